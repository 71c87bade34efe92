#!/usr/bin/env bash
# Build a software GPU for WebGPU: Mesa's lavapipe, with Vulkan's loader. Needs micromamba.
#
#   lavapipe.sh DIR      afterwards: LD_LIBRARY_PATH=DIR/lib
set -euo pipefail
folder=$(realpath -m "${1:?usage: lavapipe.sh DIR}")
[[ -f $folder/lib/libvulkan_lvp.so && -f $folder/lib/libvulkan.so.1 ]] && exit 0

rm -rf "$folder/conda-meta" # Packages from an interrupted build would look installed.
mkdir -p "$folder/conda-meta"
micromamba install -y -q -p "$folder" -c conda-forge mesa-lavapipe libvulkan-loader
