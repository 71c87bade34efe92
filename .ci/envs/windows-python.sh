#!/usr/bin/env bash
# Build a test environment with a real Windows CPython and onnxruntime-directml, run by Wine.
#
#   windows-python.sh DIR      afterwards: . DIR/env.sh; wine DIR/python/python.exe; winepath -w PATH
#
# The CPU provider works. DirectML finds no adapter and falls back to the CPU, which a route must refuse.
# Needs micromamba, and root or sudo for Debian's wine.
set -euo pipefail
[[ $(uname -m) == x86_64 ]] || { echo "windows-python.sh: needs x86-64" >&2; exit 2; }
apt_install=$(realpath "$(dirname "$0")/../apt-install")
mkdir -p "${1:?usage: windows-python.sh DIR}" && cd "$1"
[[ -f env.sh ]] && exit 0

command -v wine >/dev/null || "$apt_install" wine wine64
micromamba create -y -q -p "$PWD/python" --platform win-64 -c conda-forge python=3.11
python3 -m pip install -q --target python/Lib/site-packages --platform win_amd64 \
    --python-version 3.11 --only-binary=:all: onnxruntime-directml==1.24.4 'numpy<2.3'

# Rust extensions (pydantic, tokenizers, safetensors) import a DLL that Wine 8 lacks.
printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >prng.def
ld -m i386pep -shared -e 0 -o python/bcryptprimitives.dll prng.def

# numpy calls C runtime functions that Wine 8 lacks, so prefer the ucrtbase beside python.exe.
cat >env.tmp <<ENV
export WINEPREFIX='$PWD/prefix' WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;winedbg.exe=d'
export LANG=C.UTF-8 ORT_DISABLE_TELEMETRY=1
ENV
(. ./env.tmp && wine winecfg -v win10 >/dev/null 2>&1)
mv env.tmp env.sh
