# shellcheck shell=bash
# However many ranks connect at once, each pair of a job's nodes makes at most two TLS handshakes.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

job=$(start_job alice -w n1,n2,n3 --ntasks-per-node 4)
as alice head env AUTHKEY_SHM=0 "${SRUN[@]}" --jobid "$job" --overlap -n 12 "$PROGRAMS/openmpi4/mesh"
for node in "${NODES[@]}"; do
    records "$node" ".job == \"$job\"" | jq -se '
        def count($event): map(select(.event == $event)) | group_by(.peer_node) | map(length);
        [count("session"), count("allow")] | debug | (.[0] | length == 3 and max <= 2) and (.[1] | min >= 12)'
done
