# shellcheck shell=bash
# time-limit: 180
# The authority and the agents are killed again and again. Nothing that was acknowledged is lost.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

job=$(hold alice -w n1,n2)
start_peer one n1 step alice "$job" n1
start_peer two n2 step alice "$job" n2
reaches one two
new_host n4
install_node n4
on head authkey node token n4 >n4.txt
on n4 systemctl start authkey-agent
tpm_delay n4 20

# killer HOST UNIT LONGEST_PAUSE_IN_MS
killer() {
    while [[ ! -e enough ]]; do
        sleep "$((RANDOM % $3 + 100))e-3"
        on "$1" systemctl kill -s KILL "$2" 2>/dev/null || true
        echo "$1" >>kills
    done
}
rm -f enough kills
killers=()
for target in 'head authkey-authority 2500' 'n1 authkey-agent 1500' 'n2 authkey-agent 1500' 'n4 authkey-agent 2500'; do
    # shellcheck disable=SC2086 # three words
    killer $target &
    killers+=($!)
done
calm() { touch enough; wait "${killers[@]}"; }
trap 'calm; eventually on head authkey node revoke n4; on head authkey node forget n4; remove_host n4' EXIT

eventually --within 60 on n4 authkey enroll --token-file "$PWD/n4.txt"
admitted=() revoked=() jobs=()
for round in {1..6}; do
    for name in "kept$round" "gone$round"; do
        eventually on head authkey node admit "$name" --ek "$(sha256sum <<<"$name" | cut -c-64)"
    done
    eventually on head authkey node revoke "gone$round"
    admitted+=("kept$round") revoked+=("gone$round")
    jobs+=("$(hold bob -w n1,n2)")
    reaches one two
    reaches two one
done
# An answer may be lost after the change was made, and a job can't revoke itself twice.
revoke() { step bob "$1" n1 authkey revoke --job "$1" 2>&1 | grep -E "revoked job $1|job was revoked"; }
eventually revoke "${jobs[0]}"
calm
for host in head n1 n2 n4; do (($(grep -cx "$host" kills) > 2)) || fail "too few kills on $host"; done
on head systemctl kill -s KILL authkey-authority
online n1 n2 n4

named() { on head authkey node list --json | jq -r "[.[] | select(.state == \"$1\") | .name] | join(\" \")"; }
eventually prints "${admitted[*]}" named admitted
prints "${revoked[*]}" named revoked
eventually prints 'n1 n2 n3 n4' named online
says 'was revoked' step bob "${jobs[0]}" n2 "$PROGRAMS/peer"
for started in "${jobs[@]:1}"; do
    eventually sh -c "on n2 authkey jobs | grep -q '^$started '"
done
exchange bob "${jobs[1]}"
carried "${jobs[1]}" n1 n2

start_peer three n2 step alice "$job" n2
reaches three one
reaches one two
for node in n1 n2; do
    prints '' records "$node" ".event == \"cut\" and .job == \"$job\""
    on "$node" authkey audit verify
done
prints '' on head sinfo -h -t drain -o %N
on head sh -c "authkey node revoke 'kept[1-6]' && authkey node forget 'kept[1-6],gone[1-6]'"
