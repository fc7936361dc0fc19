# shellcheck shell=bash
# `authkey doctor` finds no problem in a healthy cluster, and finds a stopped service and a wrong clock.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

# finds STATUS 'LEVEL CHECK TEXT'... -- CMD...: doctor, started by CMD, exits with STATUS and has
# each of these findings. TEXT is a regular expression for its detail and fix.
finds() {
    local expected=$1 wanted=() report status=0 level check text
    shift
    while [[ $1 != -- ]]; do wanted+=("$1") && shift; done
    report=$("${@:2}" authkey doctor --json) || status=$?
    report=$(jq -r '.findings[] | "\(.level) \(.check) \(.detail); \(.fix // "")"' <<<"$report")
    ((status == expected)) || { echo "status $status from ${*:2}:"$'\n'"$report" >&2; return 1; }
    for text in "${wanted[@]}"; do
        read -r level check text <<<"$text"
        grep -E "^$level $check .*$text" <<<"$report" ||
            { echo "no $level of $check with '$text' from ${*:2}:"$'\n'"$report" >&2; return 1; }
    done
}

await_online "${NODES[@]}"
finds 0 'ok agent node n1' 'ok tpm EK' "ok enrolment ${ADDRESS[n1]}" 'ok clock [0-9]\.[0-9] s' \
    'ok plugin /usr/lib' 'ok mpi Open MPI' 'warning ranks srun authkey doctor' -- as alice n1
finds 0 'warning agent login node' -- as alice head
finds 0 'ok authority nodes online' 'ok scheduler listed' -- on head

echo "in a job"
job=$(start_job alice -w n2)
finds 0 "ok job serves job $job;" 'ok methods tpm' 'ok mpi Open MPI' 'ok ranks two ranks' -- step alice "$job" n2
finds 1 'problem mpi OMPI_MCA_pml=ob1' -- step alice "$job" n2 env OMPI_MCA_pml=ucx
audited n2 ".event == \"allow\" and .job == \"$job\""
finds 1 'problem job no grant' -- as alice n2 env FI_PROVIDER=authkey FI_AUTHKEY_JOB="$job"
finds 1 'problem settings partition plain' -- as alice head srun --partition=plain

echo "stopped services"
dropin=/run/systemd/system/authkey-agent.service.d clock=/usr/lib/shifted-clock
restore() {
    on n3 rm -rf "$dropin" "$clock"
    on n3 systemctl daemon-reload
    on n3 systemctl restart authkey-agent
    on head systemctl start authkey-authority authkey-slurm
    await_online "${NODES[@]}"
}
trap restore EXIT
on n3 systemctl stop authkey-agent
finds 1 'problem agent systemctl restart authkey-agent' -- as alice n3
on n3 rm /run/authkey/agent.sock # as after a reboot
finds 1 'problem agent nothing listens' -- as alice n3
on head systemctl stop authkey-authority
finds 1 'problem authority no authority answers' -- on head
eventually finds 1 'problem enrolment no authority answers' -- as alice n1
on head systemctl start authkey-authority

echo "an agent whose clock is a minute slow"
on n3 install -D -m 644 -t "$clock" "$PROGRAMS/shifted-clock.so"
/usr/bin/python3 -c 'import struct, sys; sys.stdout.buffer.write(struct.pack("qq", -60, 0))' |
    on n3 install -m 644 /dev/stdin "$clock/shifts"
on n3 install -D -m 644 /dev/stdin "$dropin/clock.conf" <<EOT
[Service]
Environment=LD_PRELOAD=$clock/shifted-clock.so SHIFTED_CLOCK=$clock/shifts
EOT
on n3 systemctl daemon-reload
on n3 systemctl start authkey-agent
eventually finds 0 'warning clock (5[0-9]|60)\.[0-9] s behind.*NTP' -- as alice n3
