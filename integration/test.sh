#!/usr/bin/env bash
# Runs every test. Without micromamba, those that need a program from conda-forge are ignored.
set -euo pipefail
cd "$(dirname "$0")/.."

if command -v micromamba >/dev/null; then
    integration/setup.sh test
    cargo build --release --locked
    exec cargo test --locked --workspace
fi

integration/setup.sh test-without-conda
cargo build --release --locked
cargo test --locked --workspace --features berth-integration/without-conda
cat <<END
The tests that say "ignored, needs conda-forge's ..." were skipped, and the others used Debian's runc.
To run them all, put micromamba on PATH or in ~/.local/bin, and run this again:
https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html
END
