#!/usr/bin/env bash
# Runs each unit test whose name starts with `fuzz_` under libFuzzer, in a process of its own.
#
# usage: run.sh [FILTER...]
# A FILTER is part of a test's name. $BERTH_FUZZ_SECONDS is the time for each test. The corpus, the
# log and any failing input of a test stay in target/fuzz/runs until its next run.
set -euo pipefail
shopt -s inherit_errexit

cd "$(dirname "$0")/../.."
export BERTH_FUZZ_SECONDS=${BERTH_FUZZ_SECONDS:-35}
target_dir=$PWD/target/fuzz
# After libFuzzer, a test also runs its random mutations. The usual number is enough here.
unset BERTH_SOAK

# LLVM's SanitizerCoverage pass, which stable Rust can run without a sanitizer.
flags=(
    -Cpasses=sancov-module
    -Cllvm-args=-sanitizer-coverage-level=4
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters
    -Cllvm-args=-sanitizer-coverage-pc-table
    -Cllvm-args=-sanitizer-coverage-trace-compares
    # Keeps comparisons of strings as calls to memcmp, where libFuzzer sees the operands.
    -Cllvm-args=-max-loads-per-memcmp=0
)

# Instrumented code links only together with libFuzzer, so only crates with fuzz tests are built.
packages=()
while read -r name dir; do
    if grep -rqE 'fn fuzz_\w+\(\)' "$dir/src"; then packages+=(--package "$name"); fi
done < <(cargo tree --locked --workspace --depth 0 --prefix none | sed -n 's/^\([^ ]*\) .*(\(.*\))$/\1 \2/p')

# With --target, RUSTFLAGS does not apply to build scripts and procedural macros. The test profile
# keeps the overflow checks and debug assertions. Prints "MANIFEST-DIRECTORY<tab>PROGRAM" lines.
build() {
    RUSTFLAGS="${flags[*]}" cargo test --locked --no-run --lib "${packages[@]}" \
        --package berth-fuzz --features berth-fuzz/libfuzzer \
        --target "$(rustc --print host-tuple)" --target-dir "$target_dir" \
        --config profile.test.opt-level=1 --message-format=json-render-diagnostics |
        sed -n 's|.*"manifest_path":"\([^"]*\)/Cargo.toml".*"executable":"\([^"]*\)".*|\1\t\2|p'
}

programs=$(build)
count=0
failed=()
while IFS=$'\t' read -r dir program; do
    crate=$(basename "${program%-*}")
    for name in $("$program" --list "$@" | sed -n 's/^\(\(.*::\)\?fuzz_[^:]*\): test$/\1/p'); do
        count=$((count + 1))
        run=$target_dir/runs/$crate/${name//::/.}
        rm -rf "$run"
        mkdir -p "$run"
        printf '%s::%s ... ' "$crate" "$name"
        if ! (cd "$dir" && BERTH_FUZZ_DIR=$run "$program" --exact "$name" --nocapture --test-threads=1) \
            </dev/null >"$run/log" 2>&1; then
            echo FAILED
            tail -n 40 "$run/log"
            failed+=("$crate::$name")
        elif ! awk '$2 == "INITED" { first = $4 }
                $2 == "DONE" { print "ok:", substr($1, 2), "inputs, coverage", first, "->", $4; done = 1 }
                END { exit !done }' "$run/log"; then
            echo "FAILED: it calls neither berth_fuzz::fuzz nor berth_fuzz::fuzz_bytes"
            failed+=("$crate::$name")
        fi
    done
done <<<"$programs"

if [ "$count" = 0 ]; then
    echo "run.sh: no fuzz test matches" >&2
    exit 1
elif [ ${#failed[@]} -gt 0 ]; then
    printf 'run.sh: failed: %s\n' "${failed[@]}" >&2
    exit 1
fi
