# shellcheck shell=bash
# Where offload is required and the NIC refuses it, the enforcer fails, and leaves its port closed.
source "$CHECKOUT/tests/enforcer/lib/guests.sh"

listen n3
prints tcp4 arrivals head n3
switch_off dpu3
eventually is_open head n3
at dpu3 sed -i 's/^offload = .*/offload = "required"/' "$CONFIG"

echo 'a dry run'
at dpu3 authkey enforcer --dry-run >"$PROBES/rules"
grep -q skip_sw "$PROBES/rules"
grep -qF "$(mac n3)" "$PROBES/rules"
is_open head n3

# A veth offloads nothing.
fails_with 'the hardware refused a rule' at dpu3 timeout 30 authkey enforcer
is_closed head n3

at dpu3 sed -i 's/^offload = .*/offload = "off"/' "$CONFIG"
switch_on dpu3
prints tcp4 arrivals head n3
none_came_late
