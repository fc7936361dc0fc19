# shellcheck shell=bash
# Every MPI library runs protected under the hooks, with shared memory unless the user says otherwise.
# time-limit: 240
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

# launch JOB LIBRARY [VARIABLE=VALUE...]: runs two ranks on n1 and one on n2.
launch() {
    local interface=pmi2
    [[ $2 != openmpi* ]] || interface=pmix
    as alice head env OMPI_MCA_mpi_yield_when_idle=1 MPIR_CVAR_ENABLE_HEAVY_YIELD=1 "${@:3}" \
        srun --mpi="$interface" --jobid "$1" --overlap -N 2 -n 3 "$PROGRAMS/$2/alltoall"
}

# within_n1 JOB: the job's connections between ranks of n1.
within_n1() { records n1 ".event == \"allow\" and .job == \"$1\" and .peer_node == \"n1\""; }

for library in openmpi4 openmpi5 mpich4 mpich mvapich intel; do
    job=$(start_job alice -w n1,n2 --ntasks-per-node 2)
    prints 'alltoall ok ranks=3' launch "$job" "$library"
    was_protected "$job" n1 n2
    prints '' within_n1 "$job"
    prints 'alltoall ok ranks=3' launch "$job" "$library" AUTHKEY_SHM=0
    [[ $(within_n1 "$job") ]] || fail "$library used shared memory against AUTHKEY_SHM=0"
    as alice head scancel "$job"
done

echo "the user's choices are named once, and another provider is reported"
job=$(start_job alice -w n1,n2 --ntasks-per-node 2)
launch "$job" openmpi4 OMPI_MCA_pml=ucx AUTHKEY_ALLOW_PROVIDERS=tcp 2>said
prints 1 grep -c 'replaced OMPI_MCA_pml=ucx with ob1' said
prints 1 grep -c 'lets tcp through' said
was_protected "$job" n1 n2
audited n1 ".event == \"unprotected\" and .job == \"$job\" and (.detail | contains(\"lets tcp through\"))"
