# shellcheck shell=bash
# Debian's Open MPI runs a data-checked all-to-all across the guests on bare verbs;ofi_rxm.

over_roce on node1 mpirun.openmpi -np 2 -host node1,node2 \
    --mca pml cm --mca mtl ofi --mca btl self --mca mtl_ofi_provider_include 'verbs;ofi_rxm' \
    target/test-programs/openmpi4/alltoall
