#!/usr/bin/env bash
# Runs the end-to-end tests in an emulated machine with cgroup v2, systemd, AppArmor, SMT and two
# NUMA nodes, each with a NIC that leads only to the other.
# It is for correctness only: its timings mean nothing.
#
# usage: guest.sh RUN...
# Each RUN is one run of the test program: variables, then its arguments, such as
#   guest.sh 'placement limits' 'BERTH_TEST_DRIVER=systemd limits'
# With the variable PART=K/N, a run has only every Nth of its tests, from the Kth on.
# $BERTH_GUEST_KERNEL adds to the kernel's command line. $BERTH_GUEST_SUITE is Debian's trixie (Linux
# 6.12), bookworm (6.1) or forky.
set -euo pipefail
shopt -s inherit_errexit

cd "$(dirname "$0")/.."
engines=$(realpath "${BERTH_ENGINES:-target/engines}")
image=$engines/guest-${BERTH_GUEST_SUITE:-trixie}
work=$(mktemp -d "$engines/.run.XXXXXX")
trap 'rm -rf "$work"' EXIT

# built NAME CARGO-ARGUMENT...: the path of the program that cargo builds.
built() {
    cargo "${@:2}" --locked --message-format=json-render-diagnostics |
        sed -n "s|.*\"executable\":\"\([^\"]*/$1\(-[0-9a-f]*\)\?\)\".*|\1|p" | tail -n 1 | grep .
}

payload=$work/payload
mkdir -p "$payload/shim" "$payload/engines"
shim=${BERTH_SHIM:-$(built containerd-shim-berth-v2 build --release)}
cp "$shim" "$(dirname "$shim")"/{berth,berth-hook} "$payload/shim"
cp "$(built e2e test --no-run --workspace --test e2e)" "$payload/e2e"
strip -o "$payload/berth-probe" "$(built berth-probe test --no-run --workspace --test e2e)"
mkdir "$payload/failpoints"
strip -o "$payload/failpoints/containerd-shim-berth-v2" "${BERTH_FAILPOINT_SHIM:-$(
    built containerd-shim-berth-v2 build --workspace --bin containerd-shim-berth-v2 --features berth/failpoints
)}"
cp -r config/{examples,chart} docs/tutorial.md "$payload"
echo "$engines" >"$payload/host-engines"
for program in "$engines"/*; do
    case ${program##*/} in
    conda | guest* | redis | keys-* | rust-* | cargo-deny | youki) ;;
    # conda-forge builds it without the support that cgroup v2 and systemd need.
    crun) mkdir -p "$payload/engines/crun/bin" && ln -s /usr/bin/crun "$payload/engines/crun/bin" ;;
    *) cp -al "$program/." "$payload/engines/${program##*/}" ;;
    esac
done

cat >"$payload/run" <<'END'
#!/bin/bash
exec >/dev/ttyS1 2>&1
stty -F /dev/ttyS1 -onlcr
export BERTH_ENGINES=/payload/engines BERTH_SHIM=/payload/shim/containerd-shim-berth-v2
export BERTH_FAILPOINT_SHIM=/payload/failpoints/containerd-shim-berth-v2
export BERTH_EXAMPLES=/payload/examples BERTH_GUEST=1 BERTH_PATIENCE=300 RUST_BACKTRACE=0
modprobe -a overlay fuse
echo '127.0.0.1 localhost' >/etc/hosts
touch /etc/resolv.conf /etc/hostname
# conda-forge's programs look for their libraries where the host has them.
mkdir -p "$(</payload/host-engines)" && ln -s /payload/engines "$(</payload/host-engines)/conda"
while read -ra words; do
    echo "guest: run ${words[0]}"
    env "${words[@]:1}" </dev/null || echo "guest: failed"
done </payload/runs
echo "guest: finished"
END
chmod +x "$payload/run"

# list_runs RUN...: for each RUN that has tests which have not passed, its number and its command.
list_runs() {
    local number=0 run words variables part tests
    for run in "$@"; do
        number=$((number + 1)) variables=() part=1/1
        read -ra words <<<"$run"
        while [[ ${words[0]:-} == *=* ]]; do
            if [[ ${words[0]} == PART=* ]]; then part=${words[0]#PART=}; else variables+=("${words[0]}"); fi
            words=("${words[@]:1}")
        done
        tests=$("$payload/e2e" --list --include-ignored "${words[@]}" | sed -n 's/: test$//p' | sed -n "${part/\//\~}p")
        [ -n "$tests" ] || { echo "guest.sh: no test matches: $run" >&2 && return 1; }
        tests=$(grep -vxFf <(passed_tests $number) <<<"$tests") || continue
        [[ $run != *--nocapture* ]] || tests+=" --nocapture"
        echo "$number ${variables[*]} /payload/e2e --include-ignored --test-threads=1 --color=never --exact ${tests//$'\n'/ }"
    done
}

# The tests of a run that have passed in an earlier boot.
passed_tests() {
    awk -v run="$1" '/^guest: run / { is_run = $3 == run } is_run && /^test .* ok$/ { print $2 }' "$work/output"
}

# With fewer CPUs than the guest has, its kernel would spin while it waits for a CPU whose thread is not
# running. So one thread then runs them all in turn.
if [ "$(nproc)" -ge 8 ]; then threads=multi; else threads=single; fi

# Without address randomization, QEMU can reuse more of the code that it has translated. Huge pages
# make its lookups of that code faster.
boot() {
    mke2fs -q -F -t ext4 -O ^has_journal -d "$payload" "$work/payload.img" 4G >/dev/null
    GLIBC_TUNABLES=glibc.malloc.hugetlb=1 timeout "${BERTH_GUEST_TIMEOUT:-3h}" qemu-system-x86_64 \
        -accel "tcg,thread=$threads" -cpu Nehalem -m 6G -nic none -display none -monitor none -no-reboot \
        -smp 8,sockets=2,cores=2,threads=2 \
        -object memory-backend-ram,id=m0,size=3G -numa node,memdev=m0,cpus=0-3 \
        -object memory-backend-ram,id=m1,size=3G -numa node,memdev=m1,cpus=4-7 \
        -drive "file=$image/root.img,format=raw,if=none,id=root,snapshot=on" -device virtio-blk-pci,bus=pci.0,drive=root \
        -drive "file=$work/payload.img,format=raw,if=none,id=payload,readonly=on" -device virtio-blk-pci,bus=pci.0,drive=payload \
        -device pxb,id=b0,bus=pci.0,numa_node=0,bus_nr=16 -netdev hubport,id=h0,hubid=0 -device virtio-net-pci,bus=b0,addr=1,netdev=h0,romfile= \
        -device pxb,id=b1,bus=pci.0,numa_node=1,bus_nr=32 -netdev hubport,id=h1,hubid=0 -device virtio-net-pci,bus=b1,addr=1,netdev=h1,romfile= \
        -kernel "$image/vmlinuz" -initrd "$image/initrd.img" \
        -append "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off norandmaps init_on_alloc=0 cryptomgr.notests net.ifnames=0 lsm=apparmor ${BERTH_GUEST_KERNEL:-} \
            systemd.run=/payload/run systemd.run_success_action=poweroff-force systemd.run_failure_action=poweroff-force" \
        -serial "file:$work/console" -serial stdio </dev/null | tee -a "$work/output"
}

# The remaining tests get another boot if the guest dies before its first test, or if its kernel hits a
# stale breakpoint in code that it has patched, which happens when a QEMU thread runs an outdated
# translation. Leaving the BPF security module out of `lsm=`, above, avoids most of that patching.
touch "$work/output"
for _ in {1..10}; do
    list_runs "$@" >"$payload/runs"
    boot || true
    if grep -qx 'guest: finished' "$work/output"; then
        grep -qxE 'guest: failed|test .* FAILED' "$work/output" && exit 1
        exit 0
    fi
    printf '\nguest.sh: the guest did not get through the tests; its console ends:\n' | tee -a "$work/output" >&2
    tail -n 40 "$work/console" >&2 || true
    if grep -q '^guest: ' "$work/output" && ! grep -q 'int3: ' "$work/console"; then break; fi
done
exit 1
