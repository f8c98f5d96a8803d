#!/usr/bin/env bash
# Packs built programs as a tarball and a .deb, and writes their checksums.
#
# usage: dist.sh PROGRAMS-DIR OUTPUT-DIR
set -euo pipefail
shopt -s inherit_errexit
umask 022

programs=$(realpath "$1")
mkdir -p "$2"
out=$(realpath "$2")
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

version=$("$programs/berth" --version)
version=${version#berth }
architecture=$(dpkg --print-architecture)
commit() { git log -1 --format="$1" 2>/dev/null; }
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(commit %ct || date +%s)}
export SOURCE_DATE_EPOCH

# The tarball is unpacked into a prefix, and the package has the same tree under /usr.
root=$work/root
tree=$root/usr
doc=$tree/share/doc/berth
install -D -s -t "$tree/bin" "$programs"/{containerd-shim-berth-v2,berth,berth-hook}
"$programs/berth" man "$tree/share/man/man1"
gzip -9n "$tree"/share/man/man1/*
for completions in bash:bash-completion/completions/berth zsh:zsh/vendor-completions/_berth \
    fish:fish/vendor_completions.d/berth.fish; do
    "$programs/berth" completions "${completions%%:*}" >"$work/completions"
    install -D -m 644 "$work/completions" "$tree/share/${completions#*:}"
done
# Nothing enables it.
install -D -m 644 -t "$tree/lib/systemd/system" config/examples/monitoring/berth-metrics.service
mkdir -p "$doc"
cp -r --parents --no-preserve=mode README.md SECURITY.md LICENSE docs config/chart config/examples "$doc"
{
    echo "berth is licensed under Apache-2.0. Its programs also contain the GNU C Library and libseccomp,"
    echo "under LGPL-2.1, which building berth from its source links anew, and these crates:"
    echo
    cargo tree --locked -p berth -e normal,no-proc-macro --prefix none --format '{p}: {l}' |
        sed '/^berth/d; s/ (\*)$//' | sort -u
} >"$doc/copyright"

tarball=berth-$version-linux-$architecture.tar.gz
# Without entries for the directories, unpacking leaves those of the prefix as they are.
(cd "$tree" && find bin lib share -type f | sort |
    tar --owner=0 --group=0 --mtime="@$SOURCE_DATE_EPOCH" -czf "$out/$tarball" -T -)

mkdir "$root/DEBIAN"
cat >"$root/DEBIAN/control" <<END
Package: berth
Version: $version
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-The berth project} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk "$tree" | cut -f 1)
Section: admin
Priority: optional
Suggests: containerd | containerd.io, runc | crun
Description: containerd shim that starts containers on CPUs of their own
 berth writes a container's cgroup and cpuset into its OCI spec before it
 starts, and moves its neighbours away first. This package has the shim,
 the OCI hooks and the operator's tool.
END
install -m 755 integration/packaging/prerm.sh "$root/DEBIAN/prerm"
install -m 755 integration/packaging/postinst.sh "$root/DEBIAN/postinst"
package=berth_${version}_$architecture.deb
dpkg-deb --root-owner-group -Zgzip --build "$root" "$out/$package" >/dev/null
(cd "$out" && sha256sum "$tarball" "$package" | tee SHA256SUMS)
