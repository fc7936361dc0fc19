# shellcheck shell=bash
# time-limit: 420
# A site moves to PostgreSQL and a second instance while a job runs. Then, under a stream of job starts
# and revocations, instances are killed, stopped and cut off, and PostgreSQL is restarted. No job
# fails, no acknowledged change is lost, and no revoked right returns.
#
# FAULTS sets the number of faults.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"
source "$CHECKOUT/tests/cluster/lib/instances.sh"

job=$(start_job alice -w n1,n2) streams=()
start_peer one n1 step alice "$job" n1
start_peer two n2 step alice "$job" n2
reaches one two
trap 'touch "$SHARED/stop-streams"; stop_instances' EXIT
start_instances
sees() { on "$1" authkey status --json | jq -r '.authority | "\(.instances | sort) \(.nodes_online)"'; }
for host in "${INSTANCES[@]}"; do eventually prints '["head","head2"] 3' sees "$host"; done

# An earlier case's restore is noted by each instance that joins.
began=$(date -u +%FT%T.%6N)

echo 'each instance serves alone'
for host in "${INSTANCES[@]}"; do
    on "$host" systemctl stop authkey-authority
    as bob head "${SRUN[@]}" -w n2,n3 "$PROGRAMS/openmpi4/alltoall"
    fails_with "no authority answers at $host:7461" on head authkey status
    on "$host" systemctl start authkey-authority
done

cd "$SHARED/home/alice" || exit
rm -f "$SHARED/stop-streams" ./*.acknowledged
is_streaming() { [[ ! -e $SHARED/stop-streams ]]; }

start_jobs() {
    local started
    while is_streaming; do
        started=$(as alice head sbatch --parsable -o 'stream.%j' -N 2 --wrap "${SRUN[*]} $PROGRAMS/openmpi4/alltoall")
        echo "$started" >>jobs.acknowledged
        eventually --within 120 has_left_queue "$started"
    done
}

# An answer may be lost after the change was made, so only an acknowledged one counts.
revoke_nodes() {
    local number=0 name
    while is_streaming; do
        name=gone$((++number))
        on head authkey node admit "$name" --ek "$(sha256sum <<<"$name" | cut -c-64)" 2>/dev/null &&
            on head2 authkey node revoke "$name" 2>/dev/null && echo "$name" >>nodes.acknowledged
        sleep 0.5
    done
}

# No job that its node has shown as revoked may ever be shown as running again.
revoke_jobs() {
    local victim
    while is_streaming; do
        victim=$(cd / && as bob head sbatch --parsable -o /dev/null -w n3 --wrap 'exec sleep 600')
        eventually --within 120 on n3 sh -c "authkey jobs | grep -q '^$victim n3 running'"
        eventually --within 120 on head authkey revoke --job "$victim" 2>/dev/null
        eventually --within 120 on n3 sh -c "authkey jobs | grep -q '^$victim n3 revoked'"
        echo "$victim" >>victims.acknowledged
        sleep 2
        if on n3 authkey jobs | grep -wf victims.acknowledged | grep ' running$'; then fail 'a revoked job is back'; fi
    done
}

for stream in start_jobs revoke_nodes revoke_jobs; do
    "$stream" &
    streams+=($!)
done
# Every kind of fault comes once in each five, in a random order.
kinds=()
for ((fault = 0; fault < ${FAULTS:-10}; fault++)); do
    ((${#kinds[@]})) || kinds=(kill stop clients database postgresql)
    index=$((RANDOM % ${#kinds[@]})) host=${INSTANCES[RANDOM % 2]} seconds=$((3 + RANDOM % 4))
    kind=${kinds[index]}
    kinds=("${kinds[@]:0:index}" "${kinds[@]:index+1}")
    echo "fault $fault: $kind, at $host, for $seconds s"
    case $kind in
    kill) on "$host" systemctl kill -s KILL authkey-authority || true ;;
    stop) on "$host" systemctl kill -s STOP authkey-authority ;;
    clients) cut_off "$host" 'tcp dport 7461' ;;
    database) cut_off "$host" 'tcp sport 5432' ;;
    postgresql) if ((fault / 5 % 2)); then on db systemctl kill -s KILL pg; else on db systemctl restart pg; fi ;;
    esac
    sleep "$seconds"
    reconnect "$host"
    on "$host" systemctl kill -s CONT authkey-authority || true
    reaches two one
done
touch "$SHARED/stop-streams"
for stream in "${streams[@]}"; do wait "$stream"; done

await_online "${NODES[@]}"
wc -l ./*.acknowledged
for list in jobs nodes victims; do (($(wc -l <"$list.acknowledged") > 2)); done
while read -r started; do
    job_is COMPLETED "$started"
    grep -q 'alltoall ok' "stream.$started"
done <jobs.acknowledged
for node in "${NODES[@]}"; do records "$node" '.event == "allow" and .method == "tpm"'; done | jq -r .job | sort -u >allowed
prints '' comm -23 <(sort jobs.acknowledged) allowed

# lost_at HOST: the acknowledged revocations that its instance lacks.
lost_at() {
    comm -23 <(sort nodes.acknowledged) <(node_list "$1" | jq -r '.[] | select(.state == "revoked").name' | sort)
    comm -23 <(sort victims.acknowledged) <(on "$1" authkey authority jobs --json | jq -r '.[] | select(.revoked).job' | sort)
}
for host in "${INSTANCES[@]}"; do
    eventually on "$host" authkey authority jobs >/dev/null
    prints '' lost_at "$host"
    eventually on "$host" authkey audit graph --job "$(tail -n 1 jobs.acknowledged)" | grep ' allowed, [0-9]* bytes'
    prints '' records "$host" ".event == \"restore\" and .time > \"$began\""
done
for node in n1 n2; do prints '' records "$node" ".event == \"cut\" and .job == \"$job\""; done
prints '' on head sinfo -h -t drain,down -o %N

echo "PostgreSQL's disk is full"
fails_with 'No space left' on db cp /dev/zero /mnt/tables/filler
fails_with 'No space left' on head authkey node token 'spare[1-2000]'
on head authkey revoke --job "$job"
is_cut_off two one
on db rm /mnt/tables/filler

mapfile -t names < <(node_list head | jq -r '.[].name | select(startswith("gone"))')
on head authkey node revoke "${names[@]}" 2>/dev/null
on head authkey node forget "${names[@]}" 2>/dev/null
for host in "${INSTANCES[@]}"; do eventually on "$host" authkey status >/dev/null; done
