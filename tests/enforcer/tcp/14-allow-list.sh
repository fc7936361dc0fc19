# shellcheck shell=bash
# With no job, a host reaches what the site lists, and no more. head plays the storage server.
source "$CHECKOUT/tests/enforcer/lib/cluster.sh"

listen head n1
prints tcp4 arrivals n1 head --to storage --port 2049
is_closed n1 head --to storage --port 2050
is_closed head n1 --ip-of storage --port 2049

echo 'an entry with no protocol still lets no RoCE through'
prints tcp4 arrivals n1 head
prints tcp4 arrivals head n1

trap 'switch_on dpu1' EXIT
switch_off dpu1
is_open n1 head --to storage --port 2050
is_open head n1 --ip-of storage --port 2049
none_came_late
