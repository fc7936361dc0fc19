# shellcheck shell=bash
# Nothing from a host outside a job reaches a member, whoever it claims to be. The drops are reported.
source "$CHECKOUT/tests/enforcer/lib/guests.sh"

start_job members
source "$CHECKOUT/tests/enforcer/lib/outsiders.sh"
at n1 authkey revoke --job members
