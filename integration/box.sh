#!/usr/bin/env bash
# A box for daemons that must not touch the host: private mount, PID, network, IPC, UTS and cgroup
# namespaces, empty /run, /var/lib and /var/log, and a parent cgroup that it sees as the root.
#
# usage: box.sh NAME CPUS [systemd]
# With the last word, the first process is a systemd of its own, which has no units to run.
# Prints the host's pid of the box's first process, and ends everything in the box, and removes its
# cgroups, when standard input closes.
set -euo pipefail

name=$1
cpus=$2
init=${3:-}
top=/sys/fs/cgroup
if [ -e $top/cgroup.controllers ]; then
    mounts=("$top")
else
    mapfile -t mounts < <(findmnt -rn -t cgroup,cgroup2 -o TARGET | grep "^$top/" | sort -u)
fi

create_cgroups() {
    local mount
    if [ -e $top/cgroup.controllers ]; then
        sed 's/[^ ]*/+&/g' $top/cgroup.controllers >$top/cgroup.subtree_control
    fi
    for mount in "${mounts[@]}"; do
        mkdir "$mount/$name"
        if [ -e "$mount/$name/cpuset.cpus" ]; then
            [ ! -e "$mount/tasks" ] || cat "$mount/cpuset.mems" >"$mount/$name/cpuset.mems"
            echo "$cpus" >"$mount/$name/cpuset.cpus"
        fi
    done
}

# On v2, a cgroup that has processes cannot pass controllers down, so the daemons get a child.
settle() {
    if [ -e "$1/cgroup.controllers" ]; then
        mkdir "$1/daemons"
        echo 0 >"$1/daemons/cgroup.procs"
    fi
    exec "${@:2}"
}

# Runs as the box's first process.
furnish() {
    local name=$1 top=$2 init=$3 host_pid mount dir link
    shift 3
    read -r host_pid _ </proc/self/stat
    mount -t proc proc /proc
    for dir in /run /var/lib /var/log; do
        mount -t tmpfs -o mode=755 tmpfs $dir
    done
    # A user namespace may mount procfs only while one with nothing mounted over it is in sight.
    mkdir -p /run/box/proc /run/box/cgroup /run/tmp
    mount -t proc proc /run/box/proc
    for dir in /proc/sys/vm /proc/sys/kernel /proc/sys/fs; do
        mount --bind -o ro $dir $dir
    done

    [ "$1" = "$top" ] || mount -t tmpfs -o mode=755 tmpfs /run/box/cgroup
    for mount in "$@"; do
        mkdir -p "/run/box/cgroup${mount#"$top"}"
        mount --bind "$mount/$name" "/run/box/cgroup${mount#"$top"}"
    done
    for link in "$top"/*; do
        [ ! -L "$link" ] || cp -P "$link" /run/box/cgroup
    done
    umount --lazy "$top"
    mount --move /run/box/cgroup "$top"
    if [ "$1" = "$top" ] && [ "$init" = systemd ]; then
        # systemd takes the cgroup that it starts in for the root.
        echo 0 >"$top/cgroup.procs"
    elif [ "$1" = "$top" ]; then
        sed 's/[^ ]*/+&/g' "$top/cgroup.controllers" >"$top/cgroup.subtree_control"
    fi
    if [ "$init" = systemd ]; then
        for dir in {/usr/lib,/etc}/systemd/system{,-generators,-environment-generators}; do
            [ ! -d "$dir" ] || mount -t tmpfs -o ro tmpfs "$dir"
        done
        mount --rbind -o ro /etc /etc
        [ ! -e /dev/console ] || mount --bind /dev/null /dev/console
        mkdir -p /run/systemd/system
        printf '[Unit]\nAllowIsolate=yes\n' >/run/systemd/system/default.target
    fi
    mount --make-rshared /
    ip link set lo up

    echo "$host_pid"
    exec >/dev/null
    [ "$init" != systemd ] || exec env -i container=berth-box /usr/lib/systemd/systemd --log-target=null
    sleep infinity &
    wait
}

tear_down() {
    local mount state
    set +e
    # On v1, the frozen do not die.
    for mount in "${mounts[@]}"; do
        find "$mount/$name" -name freezer.state 2>/dev/null | while read -r state; do echo THAWED >"$state"; done
    done
    if [ -n "${first:-}" ]; then
        kill -KILL "$first"
        wait "$first"
    fi 2>/dev/null
    for mount in "${mounts[@]}"; do
        for _ in $(seq 600); do
            [ -d "$mount/$name" ] || break
            find "$mount/$name" -depth -type d -delete 2>/dev/null || sleep 0.05
        done
        [ ! -d "$mount/$name" ] || echo "box.sh: could not remove $mount/$name" >&2
    done
}

trap tear_down EXIT
create_cgroups
(
    for mount in "${mounts[@]}"; do
        # Only the one thread moves, which spares the kernel's wait for a grace period.
        if [ -e "$mount/tasks" ]; then echo 0 >"$mount/$name/tasks"; else echo 0 >"$mount/$name/cgroup.procs"; fi
    done
    exec unshare --cgroup bash -euc "$(declare -f settle); settle \"\$@\"" box "$top/$name" \
        unshare --mount --pid --net --ipc --uts --kill-child \
        bash -euc "$(declare -f furnish); furnish \"\$@\"" box "$name" $top "$init" "${mounts[@]}"
) </dev/null &
first=$!
exec >/dev/null
read -r _ || true
