#!/usr/bin/env bash
# Build two environments with the lowest Python and dependencies that pyproject.toml allows.
#
#   lowest.sh DIR      afterwards: DIR/ort/bin/python and DIR/export/bin/python, one for each extra
#
# The export extra rules out the lowest ONNX Runtime and tokenizers, so one environment is not
# enough. Needs micromamba: PyTorch comes from conda-forge, because PyPI's brings several GB of CUDA.
set -euo pipefail
folder=$(realpath -m "${1:?usage: lowest.sh DIR}")
cd "$(dirname "$0")/../.."
stamp="$PWD $(cat pyproject.toml .ci/envs/lowest.sh | sha256sum)"
[[ -f $folder/ready && $(<"$folder/ready") == "$stamp" ]] && exit 0

python=$(sed -n 's/^requires-python = ">=\(.*\)"$/\1/p' pyproject.toml)
torch=$(grep -o '"torch>=[0-9.]*' pyproject.toml | cut -d= -f2)
rm -rf "$folder"
micromamba create -y -q -p "$folder/export" -c conda-forge "python=$python" "pytorch==$torch=cpu*" pip
"$folder/export/bin/python" -m pip install -q -c constraints.txt uv
uv=("$folder/export/bin/uv" -q --no-python-downloads)
"${uv[@]}" venv -p "$folder/export/bin/python" "$folder/ort"

echo torch >"$folder/from-conda.txt"
for extra in ort export; do
    more=(--extra speech --extra vision)
    [[ $extra == ort ]] && more+=(--extra ssh) # The other environment's uv is the one in use.
    options=(-p "$folder/$extra/bin/python" --excludes "$folder/from-conda.txt")
    "${uv[@]}" pip compile "${options[@]}" pyproject.toml --extra $extra "${more[@]}" \
        --resolution lowest-direct --only-binary :all: -o "$folder/$extra.txt"
    # The packages after `-e .` are what the tests themselves import.
    "${uv[@]}" pip install "${options[@]}" -r "$folder/$extra.txt" -e . \
        hypothesis jsonschema pytest-xdist safetensors
done
echo "$stamp" >"$folder/ready"
