#!/usr/bin/env bash
# Fetches the container managers, OCI runtimes and tools that the tests use, each into its own
# directory.
# Nothing is installed on the system: packages come through a private apt state.
#
# usage: fetch-engines.sh DIR NAME...
#   containerd-1.6 containerd-1.7 containerd-2.1 docker-26 docker-28 compose
#   runc-1.1 runc-1.4 crun youki rust-shim podman nomad kubernetes helm cni promtool busybox redis
#   guest-bookworm guest-trixie guest-forky cargo-deny rust-arm64
set -euo pipefail
shopt -s inherit_errexit

die() {
    echo "fetch-engines: $*" >&2
    exit 1
}

[ $# -ge 2 ] || die "usage: fetch-engines.sh DIR NAME..."
mkdir -p "$1"
dir=$(realpath "$1")
shift

# $DEBIAN_MIRROR, else this host's own, else (on Ubuntu) debootstrap's default.
mirror() {
    [ -z "${DEBIAN_MIRROR:-}" ] || { echo "$DEBIAN_MIRROR" && return; }
    [ -n "$(apt-get indextargets)" ] || apt-get -qq update >&2 || true
    # shellcheck disable=SC2016 # apt expands the placeholder
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p | grep . && return
    (cd "$dir/apt" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download debootstrap >&2 &&
        dpkg-deb --fsys-tarfile debootstrap_*.deb | tar -xO ./usr/sbin/debootstrap) |
        sed -n 's/^DEF_MIRROR="\(.*debian.*\)"$/\1/p' | grep . ||
        die "found no Debian mirror; name one in DEBIAN_MIRROR"
}

suite_apt() {
    local suite=$1 state=$dir/apt/$1
    shift
    apt-get -qq \
        -o Dir::State="$state/state" -o Dir::State::status=/dev/null \
        -o Dir::Cache="$state/cache" -o Dir::Etc::SourceList="$state/sources.list" \
        -o Dir::Etc::SourceParts=/dev/null -o Dir::Etc::PreferencesParts=/dev/null \
        -o APT::Sandbox::User="$(id -un)" "$@"
}

# Newer suites are signed by keys that an older host lacks. Each suite ships the
# keys of the next, so trust is passed along: host, bookworm, trixie, forky.
keyring_for() {
    case $1 in
    bookworm) echo /usr/share/keyrings/debian-archive-keyring.gpg ;;
    trixie) keyring_from bookworm ;;
    forky) keyring_from trixie ;;
    esac
}

keyring_from() {
    [ -d "$dir/keys-$1" ] || unpack "$1" "keys-$1" debian-archive-keyring >&2
    realpath "$dir/keys-$1/usr/share/keyrings/debian-archive-keyring.gpg"
}

open_suite() {
    local suite=$1 state=$dir/apt/$1 keyring url
    [ -e "$state/updated-$$" ] && return
    keyring=$(keyring_for "$suite")
    [ -e "$keyring" ] || die "$keyring is missing; install debian-archive-keyring"
    mkdir -p "$state/state/lists/partial" "$state/cache/archives/partial"
    url=$(mirror)
    echo "deb [signed-by=$keyring] $url $suite main" >"$state/sources.list"
    suite_apt "$suite" update --error-on=any
    touch "$state/updated-$$"
}

# unpack SUITE NAME PACKAGE...: the directory appears only when it is complete.
unpack() {
    local suite=$1 name=$2 work deb
    shift 2
    open_suite "$suite"
    work=$(mktemp -d "$dir/.$name.XXXXXX")
    (cd "$work" && suite_apt "$suite" download "$@")
    for deb in "$work"/*.deb; do
        dpkg-deb -x "$deb" "$work/root"
    done
    mkdir -p "$work/root/usr/bin"
    [ -e "$work/root/bin" ] || ln -s usr/bin "$work/root/bin"
    [ ! -d "$work/root/usr/sbin" ] || mv "$work/root/usr/sbin/"* "$work/root/usr/bin"
    mv "$work/root" "$dir/$name"
    rm -rf "$work"
}

conda() {
    local name=$1
    shift
    command -v micromamba >/dev/null ||
        die "micromamba is missing. It fetches $name from conda-forge; put it on PATH and run this again."
    micromamba create -q -y -r "$dir/conda" -p "$dir/conda/$name" \
        --override-channels -c conda-forge "$@" >/dev/null
    ln -s "conda/$name" "$dir/$name"
}

crate() {
    local name=$1
    shift
    cargo install --quiet --locked --root "$dir/.$name" "$@"
    mv "$dir/.$name" "$dir/$name"
}

# guest SUITE NAME: a disk with Debian and systemd, and its kernel. It runs /payload/run from a second disk.
guest() {
    local suite=$1 name=$2 checks_age=true work keyring url
    keyring=$(keyring_for "$suite")
    mkdir -p "$dir/apt"
    url=$(mirror)
    work=$(mktemp -d "$dir/.guest.XXXXXX")
    # mmdebstrap does not read the host's configuration, and a mirror may be a snapshot.
    eval "$(apt-config shell checks_age Acquire::Check-Valid-Until/b)"
    unshare --mount mmdebstrap --quiet --variant=apt --keyring="$keyring" --aptopt="Acquire::Check-Valid-Until $checks_age" \
        --include=systemd,systemd-sysv,dbus,udev,kmod,apparmor,iproute2,mawk,procps,criu,crun,strace,e2fsprogs,irqbalance,openssl,tmux,linux-image-cloud-amd64 \
        "$suite" "$work/root" "deb $url $suite main"
    # Tests start their own.
    ln -sf /dev/null "$work/root/etc/systemd/system/irqbalance.service"
    mkdir "$work/root/payload" "$work/out"
    echo "/dev/vdb /payload ext4 ro 0 0" >"$work/root/etc/fstab"
    cp -L "$work/root/vmlinuz" "$work/root/initrd.img" "$work/out"
    mke2fs -q -t ext4 -d "$work/root" "$work/out/root.img" 2G >/dev/null
    mv "$work/out" "$dir/$name"
    rm -rf "$work"
}

trap 'rm -rf "$dir/apt"' EXIT
for program in "$@"; do
    [ -e "$dir/$program" ] && continue
    echo "Fetching $program into $dir/$program"
    case $program in
    containerd-1.6) unpack bookworm "$program" containerd ;;
    containerd-1.7) unpack trixie "$program" containerd ;;
    containerd-2.1) unpack forky "$program" containerd ;;
    docker-26) unpack trixie "$program" docker.io docker-cli tini ;;
    docker-28) unpack forky "$program" docker.io docker-cli tini-static ;;
    compose) unpack trixie "$program" docker-compose ;;
    busybox) unpack bookworm "$program" busybox-static ;;
    runc-1.1) unpack bookworm "$program" runc ;;
    runc-1.4) conda "$program" 'runc=1.4' ;;
    crun) conda "$program" 'crun=1.27' ;;
    podman) conda "$program" 'podman=5.8' ;;
    nomad) conda "$program" 'nomad=1.11' ;;
    kubernetes) conda "$program" kubernetes-{node,server,client}=1.34 etcd ;;
    helm) conda "$program" 'kubernetes-helm=4' ;;
    cni) unpack bookworm "$program" containernetworking-plugins ;;
    promtool) unpack trixie "$program" promtool ;;
    cargo-deny) conda "$program" 'cargo-deny=0.19' ;;
    youki) crate "$program" youki@0.7.0 --features v1,v2,systemd,seccomp ;;
    rust-shim) crate "$program" containerd-runc-shim@0.2.0 ;;
    redis) conda "$program" redis-server curl ;;
    guest-bookworm | guest-trixie | guest-forky) guest "${program#guest-}" "$program" ;;
    rust-arm64) conda "$program" rust=1.94 rust-std-aarch64-unknown-linux-gnu=1.94 ;;
    *) die "unknown program $program" ;;
    esac
done
