# shellcheck shell=bash
# Without Slurm, an ordinary user's mpirun reaches another node over ssh.

options=(--host 'n1,n2' -n 2 --bind-to none --mca pml ob1 --mca btl 'tcp,self' --mca mpi_yield_when_idle 1)
as alice n1 mpirun.openmpi "${options[@]}" "$PROGRAMS/openmpi4/alltoall"
as bob n1 "$AUTHKEY_DEPS/openmpi5/bin/mpirun" "${options[@]}" "$PROGRAMS/openmpi5/alltoall"
