# `sudo make` does not have the invoking user's PATH, where rustup and micromamba usually are.
ifdef SUDO_USER
user_home := $(shell getent passwd $(SUDO_USER) | cut -d: -f6)
export PATH := $(PATH):$(user_home)/.cargo/bin:$(user_home)/.local/bin
ifneq ($(wildcard $(user_home)/.rustup),)
export RUSTUP_HOME ?= $(user_home)/.rustup
endif
endif

PREFIX ?= /usr/local
# Through the shell, so that the PATH above is the one searched.
CARGO := env cargo

.PHONY: build demo test bench lint install

build:
	@integration/setup.sh build
	$(CARGO) build --release --locked

demo:
	@integration/setup.sh demo
	$(CARGO) run --locked --quiet -p berth-integration --bin berth-demo

test:
	@integration/setup.sh test
	$(CARGO) test --locked --workspace

bench:
	@integration/setup.sh bench
	$(CARGO) run --locked --quiet -p berth-integration --bin berth-bench

lint:
	@integration/setup.sh lint
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) check --locked --workspace
	shellcheck .ci/run integration/*.sh

install: build
	install -D -t $(DESTDIR)$(PREFIX)/bin target/release/containerd-shim-berth-v2
