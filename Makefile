PREFIX ?= /usr/local
XDG_CACHE_HOME ?= $(HOME)/.cache
AUTHKEY_DEPS ?= $(XDG_CACHE_HOME)/authkey

# .config/nextest.toml gives each test its time limit.
NEXTEST := "$(AUTHKEY_DEPS)/nextest/bin/cargo-nextest" nextest run --release --locked

.PHONY: build demo test test-programs rust-tests test-stress test-mpi4py test-verbs test-cluster \
	test-enforcer test-wire test-fabtests check-aarch64 fuzz lint header bench install deb rpm setup-demo setup-test setup-rpm

setup-demo setup-test setup-rpm: setup-%:
	scripts/setup $*

build:
	cargo build --release --locked

demo: setup-demo build
	$(MAKE) -s -C tests fabric openmpi4
	timeout -k 5 120 scripts/two-hosts scripts/demo

# nextest doesn't run the examples in documentation comments.
test: setup-test test-programs rust-tests
	timeout -k 5 300 scripts/isolate cargo test --release --locked --doc --quiet
	scripts/isolate $(NEXTEST)

test-programs: build
	$(MAKE) -s -j2 -C tests

# This is a step of its own because Cargo can't fetch crates from inside scripts/isolate.
rust-tests:
	RUSTC_WRAPPER="$(CURDIR)/scripts/rustc-for-tests" $(NEXTEST) --no-run

test-stress:
	scripts/setup stress
	$(MAKE) test-programs
	$(MAKE) -s -C tests stress
	$(NEXTEST) --test stress --no-run
	scripts/isolate $(NEXTEST) --test stress --profile stress

# The suite often waits, so two libraries run at once.
test-mpi4py: LIBRARIES ?= openmpi4 openmpi5 mpich4 mpich mvapich intel
test-mpi4py: setup-test build
	scripts/setup mpi4py
	echo $(LIBRARIES) | xargs -n 1 -P 2 scripts/two-hosts tests/mpi4py/compare.py

test-verbs:
	rdma-core-ci/run

test-cluster:
	tests/cluster/run

test-enforcer:
	tests/enforcer/run

test-wire:
	rdma-core-ci/run tests/wire/cases

check-aarch64:
	scripts/setup aarch64
	scripts/check-aarch64

test-fabtests: setup-test build
	/usr/bin/python3 -B -m unittest discover -s fabtests
	fabtests/run

fuzz: setup-demo
	fuzz/run

lint:
	scripts/setup demo lint
	scripts/lint

header:
	AUTHKEY_WRITE_HEADER=1 cargo test --release --locked --test e2e header::

bench:
	scripts/setup bench
	$(MAKE) build
	scripts/isolate bench/run

install: build
	PREFIX="$(PREFIX)" DESTDIR="$(DESTDIR)" packaging/install

deb: setup-demo build
	packaging/deb

rpm: setup-rpm build
	packaging/rpm

# A target's prerequisites must run in their order: set-up, then build.
.NOTPARALLEL:
