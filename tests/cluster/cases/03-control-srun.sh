# shellcheck shell=bash
# Two users' Open MPI jobs run at once across n1 and n2, on plain TCP.

# No rank starts until both jobs have.
cat >both-jobs <<'EOT'
touch "started.$USER"
until [ -e started.alice ] && [ -e started.bob ]; do sleep 0.1; done
exec "$@"
EOT
rm -f started.*

pids=()
for user in alice bob; do
    as "$user" head env OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self OMPI_MCA_mpi_yield_when_idle=1 \
        srun --mpi=pmix -w n1,n2 --ntasks-per-node 2 sh both-jobs "$PROGRAMS/openmpi4/alltoall" &
    pids+=($!)
done
for pid in "${pids[@]}"; do wait "$pid"; done

as alice head srun -w n2 grep -E '^0::/system.slice/n2_slurmstepd.scope/(job_[0-9]+|s[0-9A-Z]{13})/step_0/' /proc/self/cgroup
[[ -z $CGROUP1 ]] ||
    as alice head srun -w n1 grep -E ":freezer:/slurm_n1/uid_${USERS[alice]}/job_[0-9]+/step_0$" /proc/self/cgroup
