# shellcheck shell=bash
# Debian's Open MPI runs across the guests, on libfabric 1.17.

for program in $(sample alltoall onesided lastsend); do
    mpi_across "openmpi4-$program" mpirun.openmpi -np 4 -host node1:2,node2:2 --bind-to none \
        --mca mpi_yield_when_idle 1 "target/test-programs/openmpi4/$program"
done
