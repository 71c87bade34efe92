#!/usr/bin/env bash
# Unpack Debian's copy of Fashion-MNIST (Zalando Research, MIT licence). Needs root or sudo.
#
#   fashion-mnist.sh DIR      afterwards: DIR/t10k-images-idx3-ubyte.gz and the other three files
set -euo pipefail
mkdir -p "${1:?usage: fashion-mnist.sh DIR}" && cd "$1"
[[ -f ready ]] && exit 0

update=(apt-get -qq update)
[[ $EUID == 0 ]] || update=(sudo "${update[@]}")
# Another script may hold the lock on apt's lists.
for _ in {1..30}; do
    apt-get -qq download dataset-fashion-mnist && break
    "${update[@]}" || sleep 5
done
dpkg-deb --fsys-tarfile dataset-fashion-mnist_*.deb | tar -x --wildcards '*-ubyte.gz' --transform 's|.*/||'
rm dataset-fashion-mnist_*.deb
touch ready
