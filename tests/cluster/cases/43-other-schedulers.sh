# shellcheck shell=bash disable=SC2016
# Jobs in systemd scopes are protected by the commands of docs/schedulers.md, beside Slurm's.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

restore() {
    on head sh -c 'for name in pbs flux; do authkey authority identity remove $name; rm -f /etc/authkey/$name.pem; done'
    for node in n1 n2; do on "$node" systemctl stop 'job-*.scope'; done
}
trap restore EXIT
run_page "$CHECKOUT/docs/schedulers.md" >page
grep -x pbs:123.server page
add=(on head authkey authority identity add flux /etc/authkey/flux.pem --role scheduler)
fails_with 'its own --prefix' "${add[@]}"
"${add[@]}" --prefix flux

# as_scheduler PREFIX ARGUMENT...
as_scheduler() { on head authkey scheduler --identity "/etc/authkey/$1.pem" "${@:2}"; }
# in_scope USER JOB NODE CMD...: runs CMD in a new scope, which is attached to JOB unless that is empty.
in_scope() {
    on "$3" systemd-run --quiet --scope --unit "job-$SRANDOM" bash -ec '
        scope=$(grep -m 1 -o "/system.slice/.*" /proc/self/cgroup)
        [[ ! -d /sys/fs/cgroup/systemd ]] || scope=/systemd$scope
        [[ -z $2 ]] || authkey scheduler attach "$2" --cgroup "$scope"
        exec setpriv --reuid "$1" --regid "$1" --init-groups env FI_PROVIDER=authkey "${@:4}"' in_scope "$@"
}

pbs=pbs:7.server flux=flux:18446744073709551615 slurm=$(start_job alice -w n1,n2)
fails_with 'scheduler start' on n2 authkey scheduler attach "$pbs" --cgroup /system.slice/ssh.service
as_scheduler pbs start "$pbs" --user alice --nodes n1,n2
as_scheduler flux start "$flux" --user alice --nodes 'n[1-2]'
start_peer pbs1 n1 in_scope alice "$pbs" n1
start_peer pbs2 n2 in_scope alice "$pbs" n2
start_peer flux1 n1 in_scope alice "$flux" n1
start_peer flux2 n2 in_scope alice "$flux" n2 authkey run --
reaches pbs1 pbs2
reaches flux2 flux1
was_protected "$pbs" n1 n2
is_denied flux1 pbs2

echo 'nothing else gets in'
fails_with 'in no job' in_scope alice '' n2 env FI_AUTHKEY_JOB="$pbs" "$PROGRAMS/peer"
fails_with 'user is not the one' in_scope bob "$pbs" n2 "$PROGRAMS/peer"
fails_with 'only root' as alice n2 authkey scheduler attach "$pbs" --cgroup /system.slice/ssh.service
fails_with "not one of the job's" on n3 authkey scheduler attach "$pbs" --cgroup /system.slice/ssh.service

echo "no scheduler ends another's job"
for job in "$pbs" "$slurm"; do fails_with "not this scheduler's job" as_scheduler flux end "$job"; done
on head systemctl restart authkey-slurm
on n2 systemctl restart authkey-agent
as_scheduler flux end "$flux"
is_cut_off flux2 flux1
exchange alice "$slurm"
start_peer pbs3 n2 in_scope alice "$pbs" n2
reaches pbs3 pbs1
on head authkey status
as_scheduler pbs end "$pbs"
is_cut_off pbs1 pbs2
