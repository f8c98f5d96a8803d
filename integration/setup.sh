#!/usr/bin/env bash
# Prepares a Debian or Ubuntu host, and says what it installs.
#
# usage: setup.sh build | demo | test | test-without-conda | soak | guest-SUITE | arm64 | bench | lint
set -euo pipefail

here=$(dirname "$0")
engines=${BERTH_ENGINES:-$here/../target/engines}

die() {
    echo "berth: $*" >&2
    exit 1
}

need_root() {
    [ "$(id -u)" = 0 ] || die "root is missing: $1 Run this again with sudo."
}

apt_install() {
    local package missing=()
    command -v apt-get >/dev/null || die "apt is missing; install the equivalents of: $*"
    for package in "$@"; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    need_root "apt must install ${missing[*]}."
    echo "Installing with apt: ${missing[*]}"
    # One broken source need not matter; the install says so if it does.
    apt-get -qq update || true
    DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends "${missing[@]}" >/dev/null
}

build() {
    command -v cargo >/dev/null || die "cargo is missing; install Rust 1.89 or later, for example with rustup."
    apt_install gcc libc6-dev libseccomp-dev pkg-config
}

for_sandboxes() {
    need_root "containers, namespaces and cgroups need it."
    build
    apt_install debian-archive-keyring iproute2 mount util-linux
    "$here/fetch-engines.sh" "$engines" "$@"
}

from_debian=(containerd-1.6 containerd-1.7 containerd-2.1 docker-26 docker-28 busybox cni promtool compose)
tested=("${from_debian[@]}" runc-1.4 crun podman nomad kubernetes helm)
case ${1:-} in
build) build ;;
demo) for_sandboxes containerd-1.6 runc-1.1 busybox ;;
test | test-without-conda)
    apt_install openssl procps strace systemd tmux
    [ "$1" = test ] || tested=("${from_debian[@]}" runc-1.1)
    for_sandboxes "${tested[@]}"
    ;;
soak)
    # libFuzzer is written in C++.
    apt_install g++
    "$0" test
    ;;
guest-*)
    apt_install e2fsprogs mmdebstrap qemu-system-x86
    for_sandboxes "${tested[@]}" "$1"
    ;;
arm64)
    build
    "$here/fetch-engines.sh" "$engines" rust-arm64
    ;;
bench) for_sandboxes runc-1.4 crun youki rust-shim containerd-2.1 busybox redis ;;
lint)
    build
    apt_install g++ shellcheck
    "$here/fetch-engines.sh" "$engines" cargo-deny
    ;;
*) die "usage: setup.sh build | demo | test | test-without-conda | soak | guest-SUITE | arm64 | bench | lint" ;;
esac
