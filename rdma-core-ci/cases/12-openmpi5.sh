# shellcheck shell=bash
# Open MPI 5 runs across the guests, on libfabric 2.6.

for program in $(sample onesided alltoall lastsend); do
    mpi_across "openmpi5-$program" "$AUTHKEY_DEPS/openmpi5/bin/mpirun" -np 4 -host node1:2,node2:2 \
        --bind-to none --mca mpi_yield_when_idle 1 "target/test-programs/openmpi5/$program"
done
