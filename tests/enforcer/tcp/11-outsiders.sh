# shellcheck shell=bash
# Nothing from a host outside a job reaches a member, whoever it claims to be. The drops are reported.
source "$CHECKOUT/tests/enforcer/lib/cluster.sh"

start_job alice -w n1,n2
start_job bob -w n3
source "$CHECKOUT/tests/enforcer/lib/outsiders.sh"

# With nftables, the record also names the sender.
has_drops dpu1 to-host no-path "${ADDRESS[n3]}"
