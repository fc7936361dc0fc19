# shellcheck shell=bash
# MPICH runs across the guests, on libfabric 2.6. It skips its barrier in finalize under our name, so
# the last sends matter most here.

for program in $(sample lastburst lastsend alltoall onesided); do
    mpi_across "mpich-$program" "$AUTHKEY_DEPS/mpich/bin/mpiexec" -n 4 -hosts node1,node2 \
        -genv MPIR_CVAR_ENABLE_HEAVY_YIELD 1 "target/test-programs/mpich/$program"
done
