# shellcheck shell=bash
# An MPI job runs over verbs through the enforcers, which let its hosts talk only while it lasts.
# time-limit: 240
source "$CHECKOUT/tests/enforcer/lib/guests.sh"

listen n1
is_closed n2 n1

over_roce --packets 16 at n1 authkey run --hosts n2 --job mpi -- mpirun.openmpi -np 2 -host node1,node2 \
    --bind-to none --mca mpi_yield_when_idle 1 "$CHECKOUT/target/test-programs/openmpi4/alltoall"
was_protected u0.mpi n1 n2
for dpu in dpu1 dpu2; do
    has_path path_open "$dpu" u0.mpi
    has_path path_close "$dpu" u0.mpi
done
prints '' records dpu3 '.job == "u0.mpi"'
is_closed n2 n1
none_came_late
