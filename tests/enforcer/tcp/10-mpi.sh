# shellcheck shell=bash
# An MPI job runs through the enforcers, which let its hosts talk only while it lasts.
source "$CHECKOUT/tests/enforcer/lib/cluster.sh"

listen n1
is_closed n2 n1

as alice head "${SRUN[@]}" -w n1,n2 "$PROGRAMS/openmpi4/alltoall"
job=$(on head squeue -h -t all -o %A | sort -n | tail -n 1)
was_protected "$job" n1 n2
for dpu in dpu1 dpu2; do
    has_path path_open "$dpu" "$job"
    has_path path_close "$dpu" "$job"
done
prints '' records dpu3 ".job == \"$job\""
is_closed n2 n1

echo 'IPv6, from neighbour discovery on'
job=$(start_job alice -w n1,n2)
PEER_OPTIONS="--addr $(ipv6 n1)" start_peer one n1 step alice "$job" n1
PEER_OPTIONS="--addr $(ipv6 n2)" start_peer two n2 step alice "$job" n2
reaches two one
audited n1 ".event == \"allow\" and .job == \"$job\" and (.peer | startswith(\"[$(ipv6 n2)]\"))"
is_open n2 n1
none_came_late
