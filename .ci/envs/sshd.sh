#!/usr/bin/env bash
# Provide what the tests of --ssh need to play a board: OpenSSH, a bare Python 3.10, and faketime.
#
#   sshd.sh DIR      afterwards: DIR/root/usr/sbin/sshd and DIR/python/bin/python3
#
# The server's package is only unpacked, because installing it would start a system service.
# Needs micromamba, and root or sudo for Debian's packages.
set -euo pipefail
apt_install=$(realpath "$(dirname "$0")/../apt-install")
mkdir -p "${1:?usage: sshd.sh DIR}" && cd "$1"
[[ -f ready ]] && exit 0

"$apt_install" openssh-client libwrap0 faketime
apt-get -qq download openssh-server
dpkg -x openssh-server_*.deb root && rm openssh-server_*.deb
# An sshd that runs as root needs this account, which the package's installer would add.
[[ $EUID != 0 ]] || id sshd &>/dev/null || useradd --system --shell /usr/sbin/nologin sshd
micromamba create -y -q -p "$PWD/python" -c conda-forge python=3.10
touch ready
