PREFIX ?= /usr/local

.PHONY: build demo test test-programs test-verbs lint header bench install

build:
	cargo build --release --locked

demo:
	scripts/setup demo
	$(MAKE) build
	$(MAKE) -s -C tests fabric openmpi4
	scripts/isolate scripts/demo

# The tests are built first, because crates can't be fetched from inside the namespace.
# Many tests wait rather than compute, so more of them run at once than there are cores.
test:
	scripts/setup test
	$(MAKE) test-programs
	cargo test --release --locked --no-run
	scripts/isolate cargo test --release --locked -- --test-threads 4

test-programs: build
	$(MAKE) -s -C tests

test-verbs:
	rdma-core-ci/run

lint:
	scripts/setup demo lint
	scripts/lint

header:
	AUTHKEY_WRITE_HEADER=1 cargo test --release --locked --test e2e header::

bench:
	scripts/setup test
	$(MAKE) build
	scripts/isolate bench/run

install: build
	install -D -m 755 target/release/authkey "$(DESTDIR)$(PREFIX)/bin/authkey"
	install -D -m 755 target/release/libauthkey_fi.so "$(DESTDIR)$(PREFIX)/lib/libfabric/libauthkey_fi.so"
	install -D -m 644 include/rdma/fi_ext_authkey.h "$(DESTDIR)$(PREFIX)/include/rdma/fi_ext_authkey.h"
