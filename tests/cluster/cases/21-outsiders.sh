# shellcheck shell=bash
# A job's environment gives no access: the process must be in its cgroup, as its user, on one of its nodes.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

job=$(start_job alice -w n1,n2) other=$(start_job alice -w n1,n2)
mapfile -t stolen < <(step alice "$job" n1 env | tr -d '\r' | grep -E '^(FI|SLURM|OMPI)_[A-Za-z_]*=')
[[ ${stolen[*]} == *"FI_AUTHKEY_JOB=$job"* ]]
start_peer member n1 step alice "$job" n1
# denied HOST USER REASON
denied() { audited "$1" ".event == \"deny\" and .uid == ${USERS[$2]} and .reason == \"$3\""; }

for node in n1 n2; do
    start_peer "control-$node" "$node" step alice "$job" "$node" env "${stolen[@]}"
    reaches "control-$node" member

    fails_with "user is not the one" as bob "$node" env "${stolen[@]}" "$PROGRAMS/peer"
    denied "$node" bob wrong_user
    fails_with "user is not the one" in_job_cgroup bob "$job" "$node" "$PROGRAMS/peer"

    fails_with 'in no job' as alice "$node" env "${stolen[@]}" "$PROGRAMS/peer"
    denied "$node" alice not_in_job

    start_peer "other-$node" "$node" step alice "$other" "$node" env "${stolen[@]}"
    is_denied "other-$node" member
    audited n1 ".reason == \"other_job\" and .job == \"$job\" and .peer_job == \"$other\" and .peer_node == \"$node\""
done

if on n1 test -d /sys/fs/cgroup/freezer; then
    echo 'a cgroup that its user made, which version 1 allows'
    # shellcheck disable=SC2016 # the host's shell expands these
    fails_with 'in no job' as alice n1 env "${stolen[@]}" bash -ec '
        mine=$(echo /sys/fs/cgroup/freezer/slurm_n1/uid_$UID/job_$FI_AUTHKEY_JOB/step_batch)/mine
        mkdir "$mine"
        echo $$ >"$mine/cgroup.procs"
        exec "$0"' "$PROGRAMS/peer"
fi

echo 'an enrolled node outside the grant'
fails_with "not one of the job's" in_job_cgroup alice "$job" n3 "$PROGRAMS/peer"
denied n3 alice not_in_grant
audited head ".reason == \"not_in_grant\" and .job == \"$job\" and .peer_node == \"n3\""
