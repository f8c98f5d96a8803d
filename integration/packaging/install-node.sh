#!/bin/sh
# Installs berth on the node, from a privileged container in the node's PID namespace.
set -eu

bin=${BERTH_BIN_DIR:-/usr/local/bin}
config=${CONTAINERD_CONFIG:-/etc/containerd/config.toml}
restart=${CONTAINERD_RESTART:-systemctl restart containerd}
node=/proc/1/root
# This marker outlives the container, so that a failed restart is tried again.
pending=$node/run/berth-installer.restart

on_node() {
    nsenter -t 1 -m -- env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$@"
}

if [ -e "$node/opt/berth/install-node.sh" ]; then
    echo "install-node: the first process is this container's own; set hostPID" >&2
    exit 1
fi
mkdir -p "$node$bin"
for program in /opt/berth/bin/*; do
    # After a rename, running shims keep their old file.
    cp "$program" "$node$bin/.berth-new"
    mv -f "$node$bin/.berth-new" "$node$bin/${program##*/}"
done

# The handler may go to an imported file, so berth's report says whether anything has changed.
was_pending=false
[ ! -e "$pending" ] || was_pending=true
touch "$pending"
status=0
report=$(on_node "$bin/berth" setup containerd --write --file "$config" 2>&1) || status=$?
printf '%s\n' "$report" >&2
case $report in
*"; next: "*) ;;
*) $was_pending || rm "$pending" ;;
esac
[ "$status" = 0 ] || exit "$status"
if [ -e "$pending" ]; then
    on_node sh -c "$restart"
    rm "$pending"
fi
