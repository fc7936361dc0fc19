# shellcheck shell=bash
# Two jobs get a path once both use a shared key, and lose it with their right to the key.
source "$CHECKOUT/tests/enforcer/lib/cluster.sh"

listen n1
sim=$(start_job alice -w n1) viewer=$(start_job bob -w n3) unlisted=$(start_job bob -w n2)
key=$(step alice "$sim" n1 authkey key create --job "$viewer" | tr -d '\r')

echo 'being listed opens nothing, nor does the use of the key by one job'
is_closed n3 n1
start_peer sim n1 step alice "$sim" n1 authkey run --key "$key" --
fails_with "not on the shared key's list" step bob "$unlisted" n2 authkey run --key "$key" -- "$PROGRAMS/peer"
is_closed n3 n1

start_peer viewer n3 step bob "$viewer" n3 authkey run --key "$key" --
reaches viewer sim
audited n1 ".event == \"allow\" and .job == \"$sim\" and .peer_node == \"n3\""
is_open n3 n1
is_closed n2 n1

stream viewer n3 n1
flows viewer
step alice "$sim" n1 sh -c "touch $PROBES/mark && authkey key revoke $key --job $viewer"
closes_promptly viewer "$PROBES/mark"
none_came_late
