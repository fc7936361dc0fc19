PREFIX ?= /usr/local

.PHONY: build demo test test-programs test-stress test-mpi4py test-verbs test-cluster test-fabtests test-enforcer check-aarch64 fuzz lint header bench install deb

build:
	cargo build --release --locked

demo:
	scripts/setup demo
	$(MAKE) build
	$(MAKE) -s -C tests fabric openmpi4
	scripts/two-hosts scripts/demo

# The tests are built first, because crates can't be fetched from inside the namespace.
# Many tests wait rather than compute, so more of them run at once than there are cores.
test:
	scripts/setup test
	$(MAKE) test-programs
	cargo test --release --locked --no-run
	scripts/isolate cargo test --release --locked -- --test-threads 4

test-programs: build
	$(MAKE) -s -j2 -C tests

test-stress:
	scripts/setup stress
	$(MAKE) test-programs
	$(MAKE) -s -C tests stress
	cargo test --release --locked --test stress --no-run
	scripts/isolate cargo test --release --locked --test stress -- --test-threads 3 --show-output

# The suite waits much, so two libraries run at once.
test-mpi4py: LIBRARIES ?= openmpi4 openmpi5 mpich4 mpich mvapich intel
test-mpi4py:
	scripts/setup mpi4py
	$(MAKE) build
	echo $(LIBRARIES) | xargs -n 1 -P 2 scripts/two-hosts tests/mpi4py/compare.py

test-verbs:
	rdma-core-ci/run

test-cluster:
	tests/cluster/run

test-enforcer:
	tests/enforcer/run

check-aarch64:
	scripts/setup aarch64
	scripts/check-aarch64

test-fabtests:
	scripts/setup test
	$(MAKE) build
	/usr/bin/python3 -B -m unittest discover -s fabtests
	fabtests/run

fuzz:
	scripts/setup demo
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

deb:
	scripts/setup demo
	$(MAKE) build
	packaging/deb
