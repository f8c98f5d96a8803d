#!/usr/bin/env bash
# Runs the end-to-end tests in an emulated machine with cgroup v2, systemd, AppArmor, SMT and two
# NUMA nodes, each with a NIC that leads only to the other.
# It is for correctness only: its timings mean nothing.
#
# usage: guest.sh RUN...
# Each RUN is one run of the test program: variables, then its arguments, such as
#   guest.sh 'placement limits' 'BERTH_TEST_DRIVER=systemd limits'
# $BERTH_GUEST_KERNEL adds to the kernel's command line. $BERTH_GUEST_IMAGE is guest (Linux 6.12), or
# guest-newest.
set -euo pipefail
shopt -s inherit_errexit

cd "$(dirname "$0")/.."
engines=$(realpath "${BERTH_ENGINES:-target/engines}")
image=$engines/${BERTH_GUEST_IMAGE:-guest}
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
cp "$(built berth-probe test --no-run --workspace --test e2e)" "$payload"
mkdir "$payload/failpoints"
strip -o "$payload/failpoints/containerd-shim-berth-v2" "${BERTH_FAILPOINT_SHIM:-$(
    built containerd-shim-berth-v2 build --workspace --bin containerd-shim-berth-v2 --features berth/failpoints
)}"
cp -r config/examples "$payload/examples"
for program in "$engines"/*; do
    case ${program##*/} in
    conda | guest* | redis | keys-* | kubernetes | cni | promtool | compose | cargo-deny | youki) ;;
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
export BERTH_EXAMPLES=/payload/examples BERTH_GUEST=1 BERTH_PATIENCE=180 RUST_BACKTRACE=0
modprobe -a overlay fuse
echo '127.0.0.1 localhost' >/etc/hosts
touch /etc/resolv.conf /etc/hostname
verdict=passed
while read -ra words; do
    echo "guest: ${words[*]}"
    variables=()
    while [[ ${words[0]:-} == *=* ]]; do
        variables+=("${words[0]}")
        words=("${words[@]:1}")
    done
    env "${variables[@]}" /payload/e2e --include-ignored --test-threads=1 --color=never "${words[@]}" </dev/null || verdict=failed
done </payload/runs
echo "guest: $verdict"
END
chmod +x "$payload/run"
printf '%s\n' "$@" >"$payload/runs"
mke2fs -q -t ext4 -O ^has_journal -d "$payload" "$work/payload.img" 3G >/dev/null

boot() {
    timeout "${BERTH_GUEST_TIMEOUT:-3h}" qemu-system-x86_64 \
        -accel tcg,thread=multi -cpu Nehalem -m 4G -nic none -display none -monitor none -no-reboot \
        -smp 8,sockets=2,cores=2,threads=2 \
        -object memory-backend-ram,id=m0,size=2G -numa node,memdev=m0,cpus=0-3 \
        -object memory-backend-ram,id=m1,size=2G -numa node,memdev=m1,cpus=4-7 \
        -drive "file=$image/root.img,format=raw,if=none,id=root,snapshot=on" -device virtio-blk-pci,bus=pci.0,drive=root \
        -drive "file=$work/payload.img,format=raw,if=none,id=payload,readonly=on" -device virtio-blk-pci,bus=pci.0,drive=payload \
        -device pxb,id=b0,bus=pci.0,numa_node=0,bus_nr=16 -netdev hubport,id=h0,hubid=0 -device virtio-net-pci,bus=b0,addr=1,netdev=h0,romfile= \
        -device pxb,id=b1,bus=pci.0,numa_node=1,bus_nr=32 -netdev hubport,id=h1,hubid=0 -device virtio-net-pci,bus=b1,addr=1,netdev=h1,romfile= \
        -kernel "$image/vmlinuz" -initrd "$image/initrd.img" \
        -append "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests net.ifnames=0 lsm=apparmor ${BERTH_GUEST_KERNEL:-} \
            systemd.run=/payload/run systemd.run_success_action=poweroff-force systemd.run_failure_action=poweroff-force" \
        -serial "file:$work/console" -serial stdio </dev/null | tee "$work/output"
}

# The boot is retried if the guest dies before its first test, or if its kernel hits a stale
# breakpoint in code that it has patched, which happens when a QEMU thread runs an outdated
# translation. Leaving the BPF security module out of `lsm=`, above, avoids most of that patching.
for _ in 1 2 3; do
    boot || true
    if grep -q '^guest: ' "$work/output" && ! grep -q 'Oops: int3' "$work/console"; then break; fi
    echo "guest.sh: the guest did not get through the tests; its console ends:" >&2
    tail -n 40 "$work/console" >&2 || true
done

grep -qx 'guest: passed' "$work/output" && exit
grep -qx 'guest: failed' "$work/output" || tail -n 40 "$work/console"
exit 1
