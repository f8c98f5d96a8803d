#!/bin/sh
# Installs berth on the node, from a privileged container in the node's PID namespace. With
# $BERTH_REMOVE, it takes berth off the node instead. $BERTH_SETTINGS is TOML for config.d.
set -eu

bin=${BERTH_BIN_DIR:-/usr/local/bin}
config=${CONTAINERD_CONFIG:-/etc/containerd/config.toml}
restart=${CONTAINERD_RESTART:-systemctl restart containerd}
node=/proc/1/root
settings=/etc/berth/config.d/50-chart.toml
# This marker outlives the container, so that a failed restart is tried again.
pending=$node/run/berth-installer.restart

on_node() {
    nsenter -t 1 -m -- env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$@"
}

copy_programs() {
    mkdir -p "$node$bin"
    for program in /opt/berth/bin/*; do
        # After a rename, running shims keep their old file.
        cp "$program" "$node$bin/.berth-new"
        mv -f "$node$bin/.berth-new" "$node$bin/${program##*/}"
    done
}

# Invalid settings would fail every create on the node, so they are tried first.
write_settings() {
    trial=/run/berth-installer/settings.toml
    mkdir -p "$node${trial%/*}" "$node${settings%/*}"
    printf '%s\n' "$1" >"$node$trial"
    on_node "$bin/berth" --config $trial cores >/dev/null
    cp "$node$trial" "$node$settings.new"
    mv -f "$node$settings.new" "$node$settings"
    rm -r "${node:?}${trial%/*}"
}

# set_up --write|--remove: edits containerd's configuration, and restarts it if that has changed.
set_up() {
    # The handler may go to an imported file, so berth's report says whether anything has changed.
    was_pending=false
    [ ! -e "$pending" ] || was_pending=true
    touch "$pending"
    status=0
    report=$(on_node "$bin/berth" setup containerd "$1" --file "$config" 2>&1) || status=$?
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
}

# Without the handler and the programs, such a container could neither restart nor be deleted.
await_no_containers() {
    said=
    until containers=$(on_node "$bin/berth" ps --json) && [ "$containers" = '[]' ]; do
        [ -n "$said" ] || { echo "install-node: waiting for these to end:" && on_node "$bin/berth" ps; } >&2
        said=yes
        sleep 1
    done
}

if [ -e "$node/opt/berth/install-node.sh" ]; then
    echo "install-node: the first process is this container's own; set hostPID" >&2
    exit 1
fi
copy_programs
if [ -z "${BERTH_REMOVE:-}" ]; then
    if [ -n "${BERTH_SETTINGS:-}" ]; then write_settings "$BERTH_SETTINGS"; else rm -f "$node$settings"; fi
    set_up --write
else
    await_no_containers
    set_up --remove
    rm -f "$node$settings"
    for program in /opt/berth/bin/*; do
        rm "$node$bin/${program##*/}"
    done
fi
