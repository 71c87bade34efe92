#!/usr/bin/env bash
# Build a test environment with Ollama. The tests import llama-server.sh's GGUF files into it.
#
#   ollama.sh DIR      afterwards: OLLAMA_NO_CLOUD=1 DIR/env/bin/ollama serve
#
# Needs micromamba.
set -euo pipefail
mkdir -p "${1:?usage: ollama.sh DIR}" && cd "$1"
[[ -x env/bin/ollama ]] || micromamba create -y -q -p "$PWD/env" -c conda-forge 'ollama=0.24.*=cpu*'
