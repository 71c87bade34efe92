#!/usr/bin/env bash
# Install Debian's copy of Fashion-MNIST (Zalando Research, MIT licence). Needs root or sudo.
#
#   fashion-mnist.sh DIR      afterwards: DIR/t10k-images-idx3-ubyte.gz and the other three files
set -euo pipefail
mkdir -p "${1:?usage: fashion-mnist.sh DIR}"
[[ -f $1/train-labels-idx1-ubyte.gz ]] && exit 0

"$(dirname "$0")/../apt-install" dataset-fashion-mnist
ln -sf /usr/share/datasets/fashion-mnist/*-ubyte.gz "$1"
