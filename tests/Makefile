# Builds the programs that the tests and the benchmark drive.
#
#   fabric                    the programs that use libfabric directly, such as peer; preloads
#   vendor                    stand-ins for a vendor's plugins
#   frames                    the probes of tests/enforcer, and the capture of tests/wire
#   openmpi4 openmpi5 mpich   the MPI programs, once for each library; also mpich4, mvapich and intel
#   examples                  the programs of ../examples, by their own Makefile
#   stress                    what only tests/stress needs
#   bench                     the benchmark's programs; needs valgrind's headers

OUT ?= ../target/test-programs
XDG_CACHE_HOME ?= $(HOME)/.cache
AUTHKEY_DEPS ?= $(XDG_CACHE_HOME)/authkey

CFLAGS ?= -O2 -g
STRICT := -std=c11 -D_POSIX_C_SOURCE=200809L -Wall -Wextra -Werror

MPI_LIBRARIES := openmpi4 openmpi5 mpich mpich4 mvapich intel
MPI_PROGRAMS := $(basename $(notdir $(wildcard mpi/*.c)))
COMMON := $(wildcard c/common/*.[ch] ../include/rdma/*.h)

.PHONY: all fabric vendor frames examples stress bench clean $(MPI_LIBRARIES)
.DELETE_ON_ERROR:

all: fabric vendor frames examples $(MPI_LIBRARIES) $(OUT)/shmem-put $(OUT)/api-versions
fabric: $(OUT)/peer $(OUT)/features $(OUT)/keyring $(OUT)/caller $(OUT)/misuse \
	$(OUT)/scripted $(OUT)/shifted-clock.so $(OUT)/slow-ioctl.so
vendor: $(OUT)/vendor/libcore-fi.so $(OUT)/vendor/libcollectives-fi.so
frames: $(OUT)/frames $(OUT)/capture
bench: $(addprefix $(OUT)/bench-,connecting instructions polling start timing) \
	$(foreach library,openmpi4 openmpi5 mpich,$(addprefix $(OUT)/$(library)/bench-,memory messages))
stress: $(OUT)/stress $(OUT)/churn $(OUT)/last-step.so

examples:
	$(MAKE) -C ../examples OUT=$(abspath $(OUT))/examples CFLAGS='$(STRICT) $(CFLAGS)'

clean:
	rm -rf $(OUT)

# No rpath here: LD_LIBRARY_PATH chooses the libfabric under test.
define link_fabric
@mkdir -p $(@D)
$(CC) $(STRICT) $(CFLAGS) -pthread -Ic -I../include -o $@ $(filter %.c,$^) $(LDFLAGS) -lfabric
endef

$(OUT)/peer: $(wildcard c/peer/*.[ch]) $(COMMON)
	$(link_fabric)

$(OUT)/features: $(wildcard c/features/*.[ch]) $(COMMON)
	$(link_fabric)

$(OUT)/keyring: $(wildcard c/keyring/*.[ch]) $(COMMON)
	$(link_fabric)

$(OUT)/misuse: c/misuse.c $(addprefix c/features/,features.h data.c dial.c pair.c) $(COMMON)
	$(link_fabric)

$(OUT)/caller: c/caller.c $(COMMON)
	$(link_fabric)

$(OUT)/stress: $(wildcard c/stress/*.[ch]) $(addprefix c/features/,features.h data.c dial.c pair.c) $(COMMON)
	$(link_fabric)

$(OUT)/scripted: $(addprefix c/departures/,scripted.c node.c node.h) $(COMMON)
	$(link_fabric)

$(OUT)/churn: $(wildcard c/departures/churn*.[ch] c/departures/node.[ch]) $(COMMON)
	$(link_fabric)

$(OUT)/vendor/lib%-fi.so: LDFLAGS += -shared -fPIC -fvisibility=hidden
$(OUT)/vendor/lib%-fi.so: c/vendor/%.c $(wildcard c/vendor/relay.[ch] c/common/util.[ch])
	$(link_fabric)

# Without the parts of util.c that need libfabric, which is slow to load in a guest.
$(OUT)/frames $(OUT)/capture: $(OUT)/%: c/%.c $(wildcard c/common/util.[ch])
	@mkdir -p $(@D)
	$(CC) $(STRICT) $(CFLAGS) -Ic -ffunction-sections -Wl,--gc-sections -o $@ $(filter %.c,$^)

$(OUT)/shmem-put: mpi/shmem/put.c
	@mkdir -p $(@D)
	oshcc $(CFLAGS) -Wall -Wextra -Werror -o $@ $<

$(OUT)/api-versions: c/api-versions.c
	$(link_fabric)

$(OUT)/last-step.so $(OUT)/shifted-clock.so $(OUT)/slow-ioctl.so: $(OUT)/%.so: c/%.c
	@mkdir -p $(@D)
	$(CC) $(STRICT) $(CFLAGS) -shared -fPIC -o $@ $<

$(OUT)/bench-%: ../bench/%.c ../bench/channel.c ../bench/channel.h $(COMMON)
	$(link_fabric)

$(OUT)/bench-instructions $(OUT)/bench-polling: ../bench/clock.c ../bench/clock.h

# conda-forge's wrappers default to a compiler that isn't installed with them.
conda_mpicc = OMPI_CC=$(CC) MPICH_CC=$(CC) $(AUTHKEY_DEPS)/$1/bin/mpicc \
	-Wl,-rpath,$(AUTHKEY_DEPS)/$1/lib
MPICC_openmpi4 := mpicc.openmpi
MPICC_openmpi5 := $(call conda_mpicc,openmpi5)
MPICC_mpich := $(call conda_mpicc,mpich)
MPICC_mpich4 := $(call conda_mpicc,mpich4)
MPICC_mvapich := $(call conda_mpicc,mvapich)
# The wrapper in Intel's package knows only the layout of Intel's own installer.
MPICC_intel := $(CC) -isystem $(AUTHKEY_DEPS)/intel/include -L$(AUTHKEY_DEPS)/intel/lib \
	-Wl,-rpath,$(AUTHKEY_DEPS)/intel/lib,--no-as-needed -lmpi

$(OUT)/bench-start: ../bench/start.c mpi/job.h
	@mkdir -p $(@D)
	$(MPICC_openmpi4) $(STRICT) $(CFLAGS) -o $@ $<

define mpi_rules
$1: $(MPI_PROGRAMS:%=$(OUT)/$1/%)

$(OUT)/$1/%: mpi/%.c $(wildcard mpi/*.h)
	@mkdir -p $$(@D)
	$$(MPICC_$1) $$(STRICT) $$(CFLAGS) -o $$@ $$<

$(OUT)/$1/bench-%: ../bench/mpi/%.c $(wildcard mpi/*.h)
	@mkdir -p $$(@D)
	$$(MPICC_$1) $$(STRICT) $$(CFLAGS) -Impi -o $$@ $$<
endef
$(foreach library,$(MPI_LIBRARIES),$(eval $(call mpi_rules,$(library))))
