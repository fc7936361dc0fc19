# shellcheck shell=bash
# A flush of the ruleset opens no port, and neither does a boot with a faulty configuration.
source "$CHECKOUT/tests/enforcer/lib/cluster.sh"

config=/etc/authkey/authkey.toml
on dpu1 cp "$config" "$config.good"
trap 'on dpu1 sh -c "mv $config.good $config; systemctl restart authkey-enforcer"; for_each_dpu switch_on' EXIT
start_job alice -w n1,n2
listen n1
switch_off dpu3
on dpu1 systemctl show -P Before authkey-enforcer | grep -w network-pre.target

echo 'a flush'
stream outsider n3 n1
on dpu1 systemctl kill --kill-whom=main -s STOP authkey-enforcer
on dpu1 nft flush ruleset
is_closed n2 n1
on dpu1 systemctl kill --kill-whom=main -s CONT authkey-enforcer
eventually is_open n2 n1
never_arrived outsider

echo 'a faulty edit fails the restart, and leaves the rules'
configure dpu1 's/^ports/prots/'
expect_status 1 on dpu1 systemctl restart authkey-enforcer
is_open n2 n1
never_arrived outsider

echo 'with no rules, as after a boot, the last good configuration serves'
on dpu1 nft flush ruleset
flows outsider
on dpu1 systemctl start authkey-enforcer
eventually fails_with 'last good configuration' on head authkey status
eventually is_open n2 n1
is_closed n3 n1

echo 'with no good one, the ports that can be read are closed'
on dpu1 sh -c 'systemctl stop authkey-enforcer; nft flush ruleset; rm /var/lib/authkey/last-good.toml'
configure dpu1 's/^prots/ports/; s/^networks/netwroks/'
is_open n3 n1
expect_status 1 on dpu1 systemctl start authkey-enforcer
is_closed n3 n1
none_came_late
