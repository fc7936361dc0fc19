# shellcheck shell=bash
# An administrator can list the enforcers, bind their ports, and see that one has stopped.
source "$CHECKOUT/tests/enforcer/lib/cluster.sh"

trap 'switch_on dpu2; bind_port dpu1 n1' EXIT
listed() { on head authkey enforcer list --json | jq -r "[.[] | $1] | join(\" \")"; }
status() { on head authkey status || true; }
findings() { (on head authkey doctor --json || true) | jq -r '.findings[] | select(.check == "enforcer").detail'; }

prints 'dpu1 online n1 dpu2 online n2 dpu3 online n3' listed '.name, .state, .ports[].host'
on head authkey enforcer list | grep -E "^dpu2 +online +pf0hpf +n2 +$(mac n2) +${ADDRESS[n2]}"

echo 'a file of bindings'
listen head
prints tcp4 arrivals n1 head
is_closed n1 head --mac-of n4
on head authkey enforcer bind --file - <<<"dpu1 pf0hpf n1 $(mac n1) $(mac n4) ${ADDRESS[n1]} $(ipv6 n1) 7"
prints "$(mac n1) $(mac n4) 7" listed 'select(.name == "dpu1").ports[] | .macs[], .vlans[]'
eventually prints tcp4 arrivals n1 head --mac-of n4

echo 'the units, the trail, and an enforcer that is stopped'
prints authkey on dpu3 sh -c "ps -o user= -p \$(systemctl show -P MainPID authkey-enforcer)"
on dpu3 authkey audit verify
[[ $(status) != *dpu2* && $(findings) != *dpu2* ]]
on dpu2 authkey doctor | grep 'enforcer .* guards pf0hpf'
on dpu2 systemctl stop authkey-enforcer
on dpu2 systemctl is-active authkey-enforcer-expire.timer
on dpu2 systemctl start authkey-enforcer-expire.service

eventually prints 'online offline online' listed .state
[[ $(status) == *'enforcer dpu2 is offline'* && $(findings) == *'enforcer dpu2 is offline'* ]]

echo "a command that meets the timer's work waits for it"
on dpu2 sh -e <<'EOT'
mkdir /tmp/slow && cd /tmp/slow
printf '#!/bin/sh\ntouch /tmp/slow/began; sleep 0.5; exec %s "$@"\n' "$(command -v tc)" >tc
chmod +x tc
EOT
on dpu2 sh -c "PATH=/tmp/slow:\$PATH authkey enforcer expire" &
eventually on dpu2 test -e /tmp/slow/began
on dpu2 authkey enforcer remove
wait $!
none_came_late
