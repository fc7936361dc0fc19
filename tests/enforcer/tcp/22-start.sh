# shellcheck shell=bash
# An enforcer starts closed, and stays closed if it can't do what it was told. A dry run changes nothing.
source "$CHECKOUT/tests/enforcer/lib/cluster.sh"

config=/etc/authkey/authkey.toml
on dpu1 cp "$config" "$config.good"
trap 'on head systemctl start authkey-authority; switch_off dpu1; on dpu1 mv "$config.good" "$config"
    for_each_dpu switch_on; bind_port dpu1 n1' EXIT
rules() { on dpu1 nft --stateless list ruleset; }

start_job alice -w n1,n2
listen n1
switch_off dpu3

echo 'a dry run'
switch_off dpu1
prints '' rules
on dpu1 authkey enforcer --dry-run >"$PROBES/rules"
grep -F "$(mac n1)" "$PROBES/rules" >/dev/null
grep -F "${ADDRESS[n2]}" "$PROBES/rules" >/dev/null
on dpu1 nft --check --file "$PROBES/rules"
prints '' rules
is_open n3 n1

echo 'a start with no authority to ask'
on head systemctl stop authkey-authority
on dpu1 systemctl start authkey-enforcer
eventually is_closed n3 n1
is_closed n2 n1
on head systemctl start authkey-authority
eventually is_open n2 n1
is_closed n3 n1

echo 'a port that is bound to no host'
prints tcp4 arrivals head n1
on head authkey enforcer unbind dpu1 pf0hpf
eventually is_closed head n1
is_closed n2 n1
none_came_late
