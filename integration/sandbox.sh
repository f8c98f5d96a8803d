#!/usr/bin/env bash
# A sandbox for daemons that must not touch the host. It has private mount, PID, network, IPC, UTS
# and cgroup namespaces, empty /run, /var/lib and /var/log, and a cgroup that it sees as the root.
#
# usage: sandbox.sh NAME CPUS [systemd]
# With `systemd`, its init is a private systemd with no units to run.
# Prints the pid of the sandbox's init, as the host sees it. When standard input closes, it kills
# every process in the sandbox and removes its cgroups.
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

# On v2, a cgroup that has processes cannot enable controllers for its children, so the daemons run
# in a child cgroup ("No Internal Process Constraint", Documentation/admin-guide/cgroup-v2.rst).
exec_in_child_cgroup() {
    if [ -e "$1/cgroup.controllers" ]; then
        mkdir "$1/daemons"
        echo 0 >"$1/daemons/cgroup.procs"
    fi
    exec "${@:2}"
}

# Runs as the sandbox's init.
run_init() {
    local name=$1 top=$2 init=$3 host_pid mount dir link
    shift 3
    read -r host_pid _ </proc/self/stat
    mount -t proc proc /proc
    for dir in /run /var/lib /var/log; do
        mount -t tmpfs -o mode=755 tmpfs $dir
    done
    # A user namespace may mount procfs only if a procfs with nothing mounted over it is visible.
    mkdir -p /run/sandbox/proc /run/sandbox/cgroup /run/tmp
    mount -t proc proc /run/sandbox/proc
    for dir in /proc/sys/vm /proc/sys/kernel /proc/sys/fs; do
        mount --bind -o ro $dir $dir
    done

    [ "$1" = "$top" ] || mount -t tmpfs -o mode=755 tmpfs /run/sandbox/cgroup
    for mount in "$@"; do
        mkdir -p "/run/sandbox/cgroup${mount#"$top"}"
        mount --bind "$mount/$name" "/run/sandbox/cgroup${mount#"$top"}"
    done
    for link in "$top"/*; do
        [ ! -L "$link" ] || cp -P "$link" /run/sandbox/cgroup
    done
    umount --lazy "$top"
    mount --move /run/sandbox/cgroup "$top"
    if [ "$1" = "$top" ] && [ "$init" = systemd ]; then
        # systemd treats the cgroup that it starts in as the root.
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
    [ "$init" != systemd ] || exec env -i container=berth-sandbox /usr/lib/systemd/systemd --log-target=null
    # A test can have PID 1 send a signal, as systemd does when the host shuts down.
    trap 'kill -TERM "$(</run/sandbox/terminate)"' USR1
    sleep infinity &
    until wait; do :; done
}

tear_down() {
    local mount state
    set +e
    # On v1, SIGKILL does not end a frozen process until it is thawed.
    for mount in "${mounts[@]}"; do
        find "$mount/$name" -name freezer.state 2>/dev/null | while read -r state; do echo THAWED >"$state"; done
    done
    if [ -n "${init_pid:-}" ]; then
        kill -KILL "$init_pid"
        wait "$init_pid"
    fi 2>/dev/null
    for mount in "${mounts[@]}"; do
        for _ in $(seq 600); do
            [ -d "$mount/$name" ] || break
            find "$mount/$name" -depth -type d -delete 2>/dev/null || sleep 0.05
        done
        [ ! -d "$mount/$name" ] || echo "sandbox.sh: could not remove $mount/$name" >&2
    done
}

trap tear_down EXIT
create_cgroups
(
    for mount in "${mounts[@]}"; do
        # Moving only the current thread avoids the kernel's wait for an RCU grace period.
        if [ -e "$mount/tasks" ]; then echo 0 >"$mount/$name/tasks"; else echo 0 >"$mount/$name/cgroup.procs"; fi
    done
    exec unshare --cgroup bash -euc "$(declare -f exec_in_child_cgroup); exec_in_child_cgroup \"\$@\"" sandbox "$top/$name" \
        unshare --mount --pid --net --ipc --uts --kill-child \
        bash -euc "$(declare -f run_init); run_init \"\$@\"" sandbox "$name" $top "$init" "${mounts[@]}"
) </dev/null &
init_pid=$!
exec >/dev/null
read -r _ || true
