# shellcheck shell=bash
# A revoked node is cut off by the others, whatever its own agent does, and can be reinstated.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

job=$(start_job alice -w n1,n2,n3)
for node in "${NODES[@]}"; do start_peer "$node" "$node" step alice "$job" "$node"; done
start_peer late n3 step alice "$job" n3
reaches n3 n1
read -r _ ek < <(on n3 authkey enroll --show)

# The authority's packets don't reach n3, so its agent isn't told.
block_n3=(to "${ADDRESS[n3]}" ipproto tcp sport 7461 blackhole)
on head ip rule add "${block_n3[@]}"
trap 'on head ip rule delete "${block_n3[@]}"' EXIT
on head authkey node revoke n3
eventually --within 2 audited n1 ".event == \"cut\" and .job == \"$job\" and .reason == \"node_revoked\""
is_denied late n2
audited n2 ".event == \"deny\" and .job == \"$job\" and .reason == \"node_revoked\" and .peer_node == \"n3\""
reaches n1 n2

on head ip rule delete "${block_n3[@]}"
trap - EXIT
eventually fails_with 'revoked' on n3 authkey enroll
audited head '.event == "deny" and .reason == "node_revoked" and .peer_node == "n3"'

echo "n3 $ek" >nodes.txt
on head authkey node admit --file "$PWD/nodes.txt" 2>&1 | grep 'n3 was not admitted'
fails_with 'revoked' on n3 authkey enroll
on head authkey node admit n3 --reinstate
audited head '.event == "reinstate" and .peer_node == "n3"'
on n3 authkey enroll
await_online n3
as bob head "${SRUN[@]}" -w n1,n3 "$PROGRAMS/openmpi4/alltoall"
was_protected $((job + 1)) n1 n3
