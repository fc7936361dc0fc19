# shellcheck shell=bash disable=SC2016
# A site keeps its own hooks, another SlurmUser, PrivateData and pam_slurm_adopt.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"
source "$CHECKOUT/tests/cluster/lib/settings.sh"

give_slurm_to() { on head chown -R "$1" /var/lib/slurm /etc/authkey/scheduler.pem; }
restore() {
    on n2 sh -c 'mv /etc/pam.d/sshd.saved /etc/pam.d/sshd; sed -i /^UsePAM/d /etc/ssh/sshd_config; systemctl restart ssh'
    on head sh -c 'squeue -h -o %A | xargs -r scancel'
    eventually prints '' on head squeue -h
    on head systemctl stop slurmctld
    give_slurm_to slurm
    for host in head "${NODES[@]}"; do on "$host" cp /etc/slurm{.saved,}/slurm.conf; done
    on head systemctl start slurmctld authkey-slurm
    restore_slurm_settings
}
save_slurm_settings
on n2 cp /etc/pam.d/sshd{,.saved}
trap restore EXIT

printf '#!/bin/sh\necho export SITE=ours\n' | install /dev/stdin "$SHARED/site-hook"
on head systemctl stop slurmctld
give_slurm_to daemon
for host in head "${NODES[@]}"; do
    on "$host" sed -i -e 's/^SlurmUser=.*/SlurmUser=daemon/' -e '$a PrivateData=jobs\nPrologFlags=Contain' \
        -e "\$a Prolog=$SHARED/site-hook\nTaskProlog=$SHARED/site-hook" /etc/slurm/slurm.conf
done
restart_slurm
on n2 sh -c 'printf "%s required pam_%s.so\n" account slurm_adopt auth permit session permit >/etc/pam.d/sshd
    echo UsePAM yes >>/etc/ssh/sshd_config; systemctl restart ssh'

job=$(start_job alice -w n1,n2)
prints $'ours\nauthkey' step alice "$job" n1 printenv SITE FI_PROVIDER
start_peer one n1 step alice "$job" n1

echo 'a user from whom Slurm hides jobs ends none, and the service sees them all'
on head systemctl stop authkey-slurm
on head install -o slurm -m 600 /etc/authkey/scheduler.pem /tmp/scheduler.pem
on head sh -c '{ cat /etc/authkey/authkey.toml; echo "identity = \"/tmp/scheduler.pem\""; } >/tmp/authkey.toml'
as slurm head authkey slurm watch --config /tmp/authkey.toml &
eventually fails_with 'PrivateData hides jobs' on head authkey status
kill $!
on head systemctl start authkey-slurm
eventually on head authkey status >/dev/null

echo 'a login that is adopted into the job'
start_peer login n2 as alice head ssh n2 env FI_PROVIDER=authkey
reaches login one
audited n2 ".event == \"allow\" and .job == \"$job\" and .step == \"extern\""
fails_with 'in no job' as alice head ssh n1 env FI_PROVIDER=authkey FI_AUTHKEY_JOB="$job" "$PROGRAMS/peer"

echo "a login chooses among its user's jobs, and a task does not"
later=$(start_job alice -w n2) theirs=$(start_job bob -w n2)
await_grant "$later" n2
await_grant "$theirs" n2
for claim in "$job" "$later" "$theirs"; do
    start_peer "login$claim" n2 as alice head ssh n2 env FI_PROVIDER=authkey FI_AUTHKEY_JOB="$claim"
done
reaches "login$job" one
is_denied "login$later" one
prints '' records n2 ".event == \"open\" and .job == \"$theirs\""
start_peer task n2 step alice "$later" n2 env FI_AUTHKEY_JOB="$job"
is_denied task one
