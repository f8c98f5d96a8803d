# `sudo make` does not have the invoking user's PATH, where rustup and micromamba usually are.
ifdef SUDO_USER
user_home := $(shell getent passwd $(SUDO_USER) | cut -d: -f6)
export PATH := $(PATH):$(user_home)/.cargo/bin:$(user_home)/.local/bin
ifneq ($(wildcard $(user_home)/.rustup),)
export RUSTUP_HOME ?= $(user_home)/.rustup
endif
endif

PREFIX ?= /usr/local
IMAGE ?= berth-installer:latest
ENGINES := $(or $(BERTH_ENGINES),target/engines)
# Through the shell, so that the PATH above is the one searched.
CARGO := env cargo

.PHONY: build demo test test-delegate test-delegate-core test-guest test-guest-core test-guest-newest test-guest-oldest check-arm64 soak soak-delegate soak-guest bench function-order lint advisories package install dist image

build:
	@integration/setup.sh build
	$(CARGO) build --release --locked

demo:
	@integration/demo.sh

test:
	@integration/test.sh

DELEGATE_TESTS = --skip berth_hook::
# The guest has only cgroup v2, so these also run on the host, with a systemd in their sandbox.
SYSTEMD_TESTS := a_reload_of_systemd device_rules_under_systemd a_frozen_systemd the_metrics_unit
test-delegate test-delegate-core:
	@integration/setup.sh test
	BERTH_TEST_ENGINE=runc $(CARGO) test --locked --workspace --test e2e -- $(DELEGATE_TESTS)
	[ -e /sys/fs/cgroup/cgroup.controllers ] || $(CARGO) test --locked --workspace --test e2e -- --ignored crun_ $(SYSTEMD_TESTS)
	BERTH_TEST_ENGINE=runc $(CARGO) test --locked --workspace --test e2e -- --ignored $(SYSTEMD_TESTS)

# The tests in which the native and the delegated engine differ most.
test-delegate-core: DELEGATE_TESTS = --skip berth_hook:: adoption:: bad_input:: execs:: hooks:: limits:: \
	pool:: resize:: protocol:: statistics:: terminal:: spec_reading:: seccomp:: runtime_options:: docker_parity:: pod_requests::

# The first two need a boot of their own, and the last needs cargo.
GUEST_SKIPS := --skip isolcpus --skip on_an_old_kernel --skip packages::
# Each part takes less than 30 minutes. `make test-guest PARTS=systemd-2` runs one.
GUEST_PARTS := $(foreach driver,systemd cgroupfs,$(foreach part,1 2 3 4 5 6 7 8,$(driver)-$(part))) isolcpus
test-guest: $(addprefix test-guest-part-,$(or $(PARTS),$(GUEST_PARTS)))

test-guest-part-isolcpus:
	@integration/setup.sh guest-trixie
	BERTH_GUEST_KERNEL=isolcpus=6-7 integration/guest.sh 'BERTH_TEST_DRIVER=systemd isolcpus'

test-guest-part-%:
	$(if $(filter $*,$(GUEST_PARTS)),,$(error there is no part $*; there are $(GUEST_PARTS)))
	@integration/setup.sh guest-trixie
	integration/guest.sh 'BERTH_TEST_DRIVER=$(subst -, PART=,$*)/8 $(GUEST_SKIPS)'

# The tests that need the guest, and those that differ most there. Each is part of a test's name.
GUEST_CORE := an_exec_follows_init io_huge_page limits_reach an_oom_kill_is_announced \
	a_device_that neighbours_leave init_and_exec_share
GUEST_SYSTEMD := generated::updates generated::everything a_snapshot_in_a_file \
	differential::idmapped a_cpuset_that_is_wider pod_requests:: tutorial::
GUEST_QUIET := after_several_owners pause_kill_and_statistics
test-guest-core:
	@integration/setup.sh guest-trixie
	integration/guest.sh 'BERTH_TEST_DRIVER=cgroupfs $(GUEST_CORE) whole_cores_fill partitions_hold' \
		'BERTH_TEST_DRIVER=systemd $(GUEST_CORE) a_reload apparmor differential::namespaces a_host_loop memory_is_bound every_statistic a_killed_worker a_partition_is_dissolved a_resize_moves $(GUEST_SYSTEMD) $(GUEST_QUIET)'

# What changes the host's interrupts, on Debian's newest kernel.
test-guest-newest:
	@integration/setup.sh guest-forky
	BERTH_GUEST_SUITE=forky integration/guest.sh 'BERTH_TEST_DRIVER=systemd quiet::'

# On Linux 6.1, which has no remote partitions.
test-guest-oldest:
	@integration/setup.sh guest-bookworm
	BERTH_GUEST_SUITE=bookworm integration/guest.sh 'BERTH_TEST_DRIVER=cgroupfs --skip quiet:: $(GUEST_CORE)' \
		'BERTH_TEST_DRIVER=systemd --skip quiet:: $(GUEST_CORE) a_reload every_statistic on_an_old_kernel'

# With conda-forge's Rust, since a distribution's has no other target. Nothing is linked or run.
check-arm64:
	@integration/setup.sh arm64
	PATH="$(abspath $(ENGINES))/rust-arm64/bin:$$PATH" PKG_CONFIG_ALLOW_CROSS=1 \
		$(CARGO) check --locked --workspace --all-targets --target aarch64-unknown-linux-gnu --target-dir target/arm64

# Long runs of the property tests, the fuzzers and the fault injection tests, with a new seed unless
# BERTH_SEED gives one.
SOAK_TESTS := faults:: exhaustion:: endurance:: ledger:: recovery:: stalls:: held_streams:: late_readers:: \
	child_cgroups:: reader_that_stalls containers_that_come_and_go generated::
soak soak-delegate: export BERTH_SOAK := 1
soak soak-delegate: export BERTH_SEED ?= $(shell date +%s)
soak:
	@integration/setup.sh soak
	$(CARGO) test --locked --workspace --lib --profile soak
	integration/fuzz/run.sh
	$(CARGO) test --locked --workspace --test e2e -- --nocapture --test-threads=1 $(SOAK_TESTS)

soak-delegate:
	@integration/setup.sh test
	BERTH_TEST_ENGINE=runc $(CARGO) test --locked --workspace --test e2e -- --nocapture --test-threads=1 $(SOAK_TESTS)

# The generated specs alone, on cgroup v2 with systemd.
soak-guest: export BERTH_SEED ?= $(shell date +%s)
soak-guest:
	@integration/setup.sh guest-trixie
	integration/guest.sh "BERTH_TEST_DRIVER=systemd BERTH_SOAK=1 BERTH_SEED=$$BERTH_SEED --nocapture generated::"

bench:
	@integration/setup.sh bench
	$(CARGO) build --release --locked --quiet -p berth-integration --bin berth-probe
	$(CARGO) run --release --locked --quiet -p berth-integration --bin berth-bench -- $(PARTS)

function-order:
	@integration/setup.sh test
	$(CARGO) build --release --locked --quiet -p berth-integration --bin berth-probe
	$(CARGO) run --release --locked --quiet -p berth-integration --bin berth-bench -- order

lint:
	@integration/setup.sh lint
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) clippy --locked -p berth-fuzz --features libfuzzer -- -D warnings
	$(CARGO) check --locked --workspace
	$(ENGINES)/cargo-deny/bin/cargo-deny --locked check --hide-inclusion-graph bans licenses sources
	shellcheck .ci/run integration/*.sh integration/*/*.sh

# Not part of `lint`, since it fetches RustSec's database, and can fail on unchanged code.
advisories:
	@integration/setup.sh lint
	$(ENGINES)/cargo-deny/bin/cargo-deny --locked check --hide-inclusion-graph advisories

# PACKAGE_FLAGS=--no-verify leaves out the build of each packaged crate.
package:
	@integration/setup.sh lint
	integration/packaging/crates.sh $(PACKAGE_FLAGS)

install: build
	install -D -t $(DESTDIR)$(PREFIX)/bin target/release/containerd-shim-berth-v2 target/release/berth-hook target/release/berth

dist: build
	integration/packaging/dist.sh target/release target/dist

image: dist
	integration/packaging/image.sh target/dist --tag $(IMAGE)
