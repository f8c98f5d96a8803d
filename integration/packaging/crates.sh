#!/usr/bin/env bash
# Checks that every crate can be packaged, and that the `cargo install` line of docs/install.md gives
# the three programs. It works on a copy of the working tree, so that nothing need be committed.
#
# usage: crates.sh [ARGUMENT...]
# The arguments are for `cargo package`.
set -euo pipefail

cd "$(dirname "$0")/../.."
export CARGO_TARGET_DIR=$PWD/target/crates
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mkdir "$work/source"
tar --exclude=./target --exclude=./.git -c . | tar -x --no-same-owner -C "$work/source"
cd "$work/source"
git init -q
git add -A
git -c user.name=berth -c user.email=berth@example.com commit -qm "The working tree"

cargo package --locked --workspace "$@"
# cargo never rebuilds a crate from git, so it would use those of an earlier run.
rm -rf "$CARGO_TARGET_DIR"/debug/.fingerprint/berth*
# Without optimisation and debug information it takes a fraction of the time.
cargo install --locked --debug --config profile.dev.debug=false \
    --git "file://$PWD" --root "$work/root" berth berth-hooks
for program in containerd-shim-berth-v2 berth berth-hook; do
    test -x "$work/root/bin/$program"
done
"$work/root/bin/berth" --version
