# shellcheck shell=bash
# time-limit: 240
# The rollout page leads from observe to require, and each level does to a step what it says.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

hosts=(head "${NODES[@]}")
for host in "${hosts[@]}"; do on "$host" cp /etc/authkey/authkey.toml{,.before}; done
restore() {
    for host in "${hosts[@]}"; do on "$host" mv /etc/authkey/authkey.toml{.before,}; done
    on n2 systemctl start authkey-agent authkey-monitor
    on head systemctl restart authkey-slurm
    await_online "${NODES[@]}"
}
trap restore EXIT
cd "$SHARED/home/alice" || exit
install -m 644 "$CHECKOUT/tests/cluster/host/talk.py" .

# set_slurm TEXT: TEXT becomes the table [slurm] on every host.
set_slurm() {
    local host
    for host in "${hosts[@]}"; do
        { on "$host" sed -n '/^\[slurm\]/q; p' /etc/authkey/authkey.toml.before && printf '[slurm]\n%s\n' "$1"; } |
            on "$host" sh -c 'cd /etc/authkey && cat >new && mv new authkey.toml'
    done
}
# on_both JOB CMD...: runs a step with one task on each of n1 and n2.
on_both() { as alice head "${SRUN[@]}" --jobid "$1" --overlap -N 2 -n 2 "${@:2}"; }
# talk JOB SECONDS [OPTION...]
talk() { on_both "$1" "${@:3}" /usr/bin/python3 talk.py "$2" n1; }
# mpi_until_found JOB EVENT VARIABLE...: runs an MPI step until the cluster has that record of it.
mpi_until_found() {
    local step
    as alice head touch "$PWD/rounds"
    on_both "$1" env "${@:3}" "$PROGRAMS/openmpi4/traffic" rounds &>output &
    step=$!
    eventually audited cluster ".event == \"$2\" and .job == \"$1\""
    rm rounds
    wait "$step"
}
ucx=(OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any 'UCX_TLS=tcp,self')
steps_with() { records cluster ".event == \"$1\" and .job == \"$2\"" | jq -rs 'map(.step) | unique | join(" ")'; }

run_page "$CHECKOUT/docs/rollout.md"

echo 'observe'
set_slurm $'level = "observe"\nopt_in = true\n[slurm.partition.plain]\nopt_in = false'
could=$(start_job alice -w n1,n2) could_not=$(start_job alice -w n1,n2)
prints '' on_both "$could" sh -c 'env | grep -E "^(FI_|MPIR_CVAR|OMPI_MCA_(pml|btl))" || true'
mpi_until_found "$could" protectable
prints '' sed -n /authkey/p output
prints $'talked\ntalked' talk "$could_not" 1.5
readiness() { on head authkey audit readiness --json | jq -r ".[] | select(.job == \"$1\") | \"\(.verdict) \(.why)\""; }
eventually audited cluster ".event == \"unprotectable\" and .job == \"$could_not\""
readiness "$could" | grep '^protectable traffic .* on n[12] used .*, with n[12]$'
readiness "$could_not" | grep '^unprotectable it uses neither libfabric .* on n1 used TCP sockets of its own, with n2$'
prints '' records n1 ".event == \"allow\" and .job == \"$could\""

echo 'opting in'
exchange alice "$could" --export=ALL,AUTHKEY_LEVEL=protect
was_protected "$could" n1 n2
eventually audited cluster ".event == \"level_choice\" and .job == \"$could\" and .step == \"2\" and .detail == \"protect\""
fails_with 'is not allowed in this partition' as alice head env AUTHKEY_LEVEL=protect srun -p plain echo ran
fails_with 'set it to observe, protect or require' on_both "$could" --export=ALL,AUTHKEY_LEVEL=yes echo ran

echo 'an observed job needs no agent, and an edit of the level does not reach a running job'
on n2 systemctl stop authkey-agent
prints ran as alice head timeout 10 srun -w n2 echo ran
on n2 systemctl start authkey-agent
set_slurm 'level = "require"'
prints $'talked\ntalked' talk "$could_not" 1.5

echo 'protect: each step is judged by its own traffic'
set_slurm $'opt_out = true\n[slurm.partition.plain]\nlevel = "require"\nopt_out = false'
job=$(start_job alice -w n1,n2)
on_both "$job" hostname
exchange alice "$job" 2>output
prints '' sed -n /authkey/p output
mpi_until_found "$job" unprotected "${ucx[@]}"
grep '^authkey: UNPROTECTED: traffic .* used UCX, with n[12]' output
prints 2 steps_with unprotected "$job"
was_protected "$job" n1 n2

echo 'opting out, even within a protected batch script'
prints $'talked\ntalked' talk "$job" 1.5 --export=ALL,AUTHKEY_LEVEL=observe
eventually audited cluster ".job == \"$job\" and .step == \"3\" and (.detail // \"\" | endswith(\"had opted out\"))"
prints 3 steps_with level_choice "$job"
as alice head sbatch --wait -w n1 -o inner --wrap \
    'printenv FI_PROVIDER; AUTHKEY_LEVEL=observe srun sh -c "printenv FI_PROVIDER || echo none"'
prints $'authkey\nnone' cat inner

echo 'require'
job=$(start_job alice -p plain -w n1,n2)
on_both "$job" hostname
exchange alice "$job"
was_protected "$job" n1 n2
ended='authkey: ending this step, because its level is require'
fails_with "$ended" talk "$job" 100 --export=ALL,AUTHKEY_LEVEL=observe
as alice head touch "$PWD/rounds"
fails_with 'used UCX' on_both "$job" env "${ucx[@]}" "$PROGRAMS/openmpi4/traffic" rounds
eventually prints '2 3' steps_with unprotected "$job"
echo 'a port that serves a host outside the job is no traffic between its nodes'
step alice "$job" n1 /usr/bin/python3 -m http.server 19999 &>/dev/null &
server=$!
fetch() { on "$1" bash -c 'exec 3<>/dev/tcp/n1/19999; printf "GET / HTTP/1.0\r\n\r\n" >&3; grep -q 200 <&3'; }
for host in n3 head; do eventually fetch "$host"; done
sleep 2
kill -0 "$server"
fetch n2
expect_status 137 wait "$server"
job_is RUNNING "$job"
on n1 rm "/run/authkey-jobs/$job"
fails_with 'prolog has not run' step alice "$job" n1 true

echo 'a job that requires the monitor does not start without it'
on n2 systemctl stop authkey-monitor
as alice head srun -p plain -w n2 touch started &
waiting=$!
prints ran as alice head srun -p batch -w n2 echo ran
expect_status 1 test -e started
on n2 systemctl start authkey-monitor
wait "$waiting"

echo 'an unknown partition is an error, and protects the one that was meant'
set_slurm 'partitions = ["Batch"]'
on head systemctl restart authkey-slurm
eventually fails_with 'Slurm has no partition \"Batch\"' on head authkey status --json
fails_with 'Slurm has no partition "Batch"' as alice head authkey doctor
prints authkey as alice head srun -w n1 printenv FI_PROVIDER

echo "a mistake in one service's settings harms no job"
set_slurm $'partitions = ["batch"]\ninterval = 5\n[authority]\nlease = 30m\n[enforcer]\nprots = []'
as alice head "${SRUN[@]}" -w n1,n2 "$PROGRAMS/openmpi4/alltoall"
was_protected "$(on head squeue -h -t all -o %A | sort -n | tail -n 1)" n1 n2
prints '' as alice head srun -p plain -w n1 sh -c 'printenv FI_PROVIDER || true'
fails_with 'key "lease"' on head authkey status
expect_status 78 on head authkey authority serve

echo 'a mistake in a level lowers none'
set_slurm 'level = "require"'
job=$(start_job alice -w n1,n2)
on_both "$job" true
set_slurm $'level = "observe"\n[slurm.partition.batch]\nlevel = require'
as alice head srun -w n3 printenv FI_PROVIDER >provider &
waiting=$!
fails_with "$ended" talk "$job" 100
prints '' cat provider
set_slurm ''
wait "$waiting"
prints authkey cat provider
