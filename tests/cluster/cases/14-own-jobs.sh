# shellcheck shell=bash
# Without a scheduler, users run jobs on the nodes that they are allowed, and share keys.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"
source "$CHECKOUT/tests/cluster/lib/settings.sh"

fails_with 'may not use n1' as alice n1 authkey run --hosts n2 -- true
reconfigure head $'[users]\nalice = "n[1-2]"\nbob = "*"'
trap 'reconfigure head ""' EXIT
fails_with 'may not use n3' as alice n1 authkey run --hosts n2,n3 -- true
fails_with 'may not use n3' as alice n3 authkey run --hosts n1 -- true
audited head ".reason == \"not_permitted\" and .uid == ${USERS[alice]}"

run() { as alice n1 env OMPI_MCA_mpi_yield_when_idle=1 authkey run --hosts n2 --job "$1" -- "${@:2}"; }
own=u${USERS[alice]}
run four mpirun.openmpi --host n1,n2 --bind-to none -x HOME "$PROGRAMS/openmpi4/alltoall"
was_protected "$own.four" n1 n2
run five "$AUTHKEY_DEPS/openmpi5/bin/mpirun" --host n1,n2 --bind-to none "$PROGRAMS/openmpi5/alltoall"
was_protected "$own.five" n1 n2
run mpich "$AUTHKEY_DEPS/mpich/bin/mpiexec" -hosts n1,n2 -n 2 "$PROGRAMS/mpich/alltoall"
was_protected "$own.mpich" n1 n2
expect_status 123 run idle true
expect_status 123 run around mpirun.openmpi --host n1,n2 --bind-to none --mca btl self,tcp,ofi \
    --mca btl_ofi_mode 0 "$PROGRAMS/openmpi4/alltoall"
audited n1 ".event == \"unprotected\" and .job == \"$own.around\" and (.detail | contains(\"btl/tcp\"))"
as alice n1 authkey doctor | grep -E '^ok +ranks'
fails_with 'in no job' as alice n2 env FI_PROVIDER=authkey FI_AUTHKEY_JOB="$own.four" "$PROGRAMS/peer"

echo "bob's viewer attaches to alice's Slurm job, and is cut off"
job=$(start_job alice -w n1)
key=$(as alice n1 authkey key create --job "$job" --job "u${USERS[bob]}.viewer")
fails_with 'no such key' as bob n3 authkey key allow "$key" --uid "${USERS[bob]}"
fails_with 'may not use n3' as alice n3 authkey key list
start_peer sim n1 step alice "$job" n1 authkey run --key "$key" --
start_peer viewer n3 as bob n3 authkey run --job viewer --key "$key" --
reaches viewer sim
fails_with "not on the shared key's list" as bob n3 authkey run --job "$job" --key "$key" -- "$PROGRAMS/peer"
as alice n1 authkey key revoke "$key" --job "u${USERS[bob]}.viewer"
is_cut_off viewer sim
audited head ".event == \"key_revoke\" and .uid == ${USERS[alice]} and .peer_node == \"n1\""

echo "a job's own processes manage its keys, and revoke it"
made=$(step alice "$job" n1 authkey key create | tr -d '\r')
as alice n1 authkey key list --json | jq -e ".[] | select(.key == \"$made\") | .members[0].job == \"$job\""
start_peer late n3 as bob n3 authkey run --job late --key "$(as bob n3 authkey key create --job late)" --
on head authkey authority revoke-keys "${USERS[bob]}"
prints '[]' as bob n3 authkey key list --json
is_cut_off late late
as alice n2 authkey revoke --job "$job"
fails_with 'was revoked' step alice "$job" n1 "$PROGRAMS/peer"
