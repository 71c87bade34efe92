#!/usr/bin/env bash
# Provide a Chromium for the report's tests: the one on PATH, or else Debian's.
#
#   chromium.sh DIR      afterwards: DIR/chromium
set -euo pipefail
apt_install=$(realpath "$(dirname "$0")/../apt-install")
mkdir -p "${1:?usage: chromium.sh DIR}" && cd "$1"
[[ -x chromium ]] && exit 0

browser() { command -v chromium || command -v google-chrome; }

browser >/dev/null || "$apt_install" chromium fonts-dejavu-core
ln -sf "$(browser)" chromium
