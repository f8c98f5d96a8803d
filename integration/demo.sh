#!/usr/bin/env bash
# Prepares and runs the demo, and shows that it is working while a step prints nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

# step TITLE COMMAND...: passes on what the command prints, and adds a dot for each 2 s of silence.
step() {
    local line status
    printf '%s ' "$1"
    "${@:2}" 2>&1 | while :; do
        status=0
        IFS= read -r -t 2 line || status=$?
        [ -z "$line" ] || printf '\n  %s ' "$line"
        # `read` gives 1 at the end of the input, and more than 128 at its timeout.
        [ $status != 1 ] || break
        [ $status = 0 ] || printf .
    done
    echo
}

if [ -e "${CARGO_TARGET_DIR:-target}/debug/berth-demo" ]; then
    echo "This takes about 20 seconds, and some minutes more if the source has changed."
else
    echo "This takes about 6 minutes on two cores, nearly all of it to build. Later runs take 20 seconds."
fi
step "[1/3] Fetching containerd, runc and busybox" integration/setup.sh demo
step "[2/3] Building berth" cargo build --release --locked --quiet
step "[3/3] Building the demo" cargo build --locked --quiet -p berth-integration --bin berth-probe --bin berth-demo
exec cargo run --locked --quiet -p berth-integration --bin berth-demo
