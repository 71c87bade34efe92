#!/usr/bin/env bash
# Build Python 3.10 with the PyTorch and transformers that torch-dml requires. Needs micromamba.
#
#   torch-2.4.sh DIR      afterwards: DIR/bin/python
set -euo pipefail
folder=$(realpath -m "${1:?usage: torch-2.4.sh DIR}")
[[ -f $folder/ready ]] && exit 0

rm -rf "$folder"
micromamba create -y -q -p "$folder" -c conda-forge python=3.10 'pytorch=2.4.1=cpu*' pip
"$folder/bin/python" -m pip install -q transformers==4.57.6
touch "$folder/ready"
