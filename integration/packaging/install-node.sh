#!/bin/sh
# Installs berth on the node, from a privileged container in the node's PID namespace.
set -eu

bin=${BERTH_BIN_DIR:-/usr/local/bin}
config=${CONTAINERD_CONFIG:-/etc/containerd/config.toml}
restart=${CONTAINERD_RESTART:-systemctl restart containerd}
node=/proc/1/root
# Outlasts this container, so that a restart that failed is tried again.
before=$node/run/berth-installer.config

on_node() {
    nsenter -t 1 -m -- env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$@"
}

checksum() {
    # shellcheck disable=SC2016 # the inner shell expands it
    on_node sh -c 'cat "$0" 2>/dev/null' "$config" | sha256sum
}

if [ -e "$node/opt/berth/install-node.sh" ]; then
    echo "install-node: the first process is this container's own; set hostPID" >&2
    exit 1
fi
mkdir -p "$node$bin"
for program in /opt/berth/bin/*; do
    # Renaming leaves running shims their old file.
    cp "$program" "$node$bin/.berth-new"
    mv -f "$node$bin/.berth-new" "$node$bin/${program##*/}"
done

[ -e "$before" ] || checksum >"$before"
on_node "$bin/berth" setup containerd --write --file "$config"
[ "$(checksum)" = "$(cat "$before")" ] || on_node sh -c "$restart"
rm "$before"
