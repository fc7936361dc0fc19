# shellcheck shell=bash
# time-limit: 180
# The authority and the agents are killed again and again. Nothing that was acknowledged is lost.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

job=$(start_job alice -w n1,n2)
start_peer one n1 step alice "$job" n1
start_peer two n2 step alice "$job" n2
reaches one two
new_host n4
install_node n4
on head authkey node token n4 >n4.txt
on n4 systemctl start authkey-agent
tpm_delay n4 20

# kill_repeatedly HOST UNIT MAX_PAUSE_IN_MS SEED: counts in the file `kills` each time it hits a process.
kill_repeatedly() {
    # Bash gives every subshell a new seed of its own choice.
    RANDOM=$4
    while [[ ! -e stop-killing ]]; do
        sleep "$((RANDOM % $3 + 100))e-3"
        if on "$1" systemctl kill --kill-whom=main -s KILL "$2" 2>/dev/null; then echo "$1" >>kills; fi
    done
}
rm -f stop-killing kills
killers=()
for target in 'head authkey-authority 2500' 'n1 authkey-agent 1500' 'n2 authkey-agent 1500' 'n4 authkey-agent 2500'; do
    seed=$RANDOM
    # shellcheck disable=SC2086 # three words
    kill_repeatedly $target "$seed" &
    killers+=($!)
done
stop_killing() { touch stop-killing; wait "${killers[@]}"; }
trap 'stop_killing; eventually on head authkey node revoke n4; on head authkey node forget n4; remove_host n4' EXIT

eventually --within 60 on n4 authkey enroll --token-file "$PWD/n4.txt"
admitted=() revoked=() jobs=()
for round in {1..6}; do
    for name in "kept$round" "gone$round"; do
        eventually on head authkey node admit "$name" --ek "$(sha256sum <<<"$name" | cut -c-64)"
    done
    eventually on head authkey node revoke "gone$round"
    admitted+=("kept$round") revoked+=("gone$round")
    jobs+=("$(start_job bob -w n1,n2)")
    reaches one two
    reaches two one
done
# An answer may be lost after the change was made, and a job can't revoke itself twice.
revoke() {
    local output
    output=$(step bob "$1" n1 authkey revoke --job "$1" 2>&1) || true
    grep -E "revoked job $1|job was revoked" <<<"$output"
}
eventually revoke "${jobs[0]}"
was_killed_often() { (($(grep -cx "$1" kills) > 2)); }
for host in head n1 n2 n4; do eventually was_killed_often "$host"; done
stop_killing
on head systemctl kill -s KILL authkey-authority
await_online n1 n2 n4

named() { node_list head | jq -r "[.[] | select(.state == \"$1\") | .name] | join(\" \")"; }
eventually prints "${admitted[*]}" named admitted
prints "${revoked[*]}" named revoked
eventually prints 'n1 n2 n3 n4' named online
fails_with 'was revoked' step bob "${jobs[0]}" n2 "$PROGRAMS/peer"
for started in "${jobs[@]:1}"; do await_grant "$started" n1 n2; done
exchange bob "${jobs[1]}"
was_protected "${jobs[1]}" n1 n2

start_peer three n2 step alice "$job" n2
reaches three one
reaches one two
for node in n1 n2; do
    prints '' records "$node" ".event == \"cut\" and .job == \"$job\""
    on "$node" authkey audit verify
done
prints '' on head sinfo -h -t drain -o %N
on head sh -c "authkey node revoke 'kept[1-6]' && authkey node forget 'kept[1-6],gone[1-6]'"
