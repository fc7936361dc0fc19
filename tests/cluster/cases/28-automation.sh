# shellcheck shell=bash
# An administrator's commands can be run twice, and say in JSON whether they changed anything.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

# changes HOST ARG...: prints `changed`.
changes() { on "$1" authkey "${@:2}" --json | jq .changed; }
# twice ARG...: the first run changes something, and the second says that it has not.
twice() {
    prints true changes head "$@"
    prints false changes head "$@"
    on head authkey "$@" 2>&1 | grep '^authkey: nothing changed: '
}
ek=$(printf '%064d' 7)

twice node admit spare --ek "$ek"
twice node admit spare --address 192.0.2.99
twice node revoke spare
twice node admit spare --reinstate
on head authkey node revoke spare
twice node forget spare
twice authority identity add carol /root/carol.pem --role admin
twice authority identity remove carol
twice revoke --job u1.none
twice revoke --job u1.none --lift
prints false changes head authority revoke-keys 1
prints false changes head node approve n3
prints true changes head authority backup /root/nightly --replace
fails_with 'is no backup' on head authkey authority backup /root/carol.pem --replace
on head rm /root/{carol.pem,nightly}

echo 'tokens'
on head authkey node token n1,spare >tokens
prints spare cut -d ' ' -f 1 tokens
prints false changes head node token 'n[1-3]'
prints false changes n1 enroll --token-file "$PWD/tokens"
on head authkey node token n1 --replace --json | jq -e '.tokens[0].name == "n1"'
prints $'n1 true\nspare false' sh -c "on head authkey node tokens --json | jq -r '.[] | \"\(.name) \(.replace)\"'"
twice node token n1,spare --cancel
prints '[]' on head authkey node tokens --json
on head sh -c 'authkey node revoke spare && authkey node forget spare'

echo 'an enrolment with the agent stopped'
on n1 systemctl stop authkey-agent
trap 'on n1 systemctl start authkey-agent; await_online n1' EXIT
prints false changes n1 enroll
on n1 systemctl start authkey-agent

echo 'boot states'
await_online n1
twice boot record stable --node n1 --pcrs 0-3
on head authkey boot export >states.json
twice boot remove stable
twice boot import "$PWD/states.json"
on head authkey boot export | cmp - states.json
as alice head srun -w n1 true
on head authkey boot remove stable
