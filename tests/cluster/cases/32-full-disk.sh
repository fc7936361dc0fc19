# shellcheck shell=bash
# With its audit disk full a node makes no new connection, breaks none, and later says what was lost.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

on n1 sh -ec 'systemctl stop authkey-agent
    cp -a /var/log/authkey /root/audit
    mount -t tmpfs -o size=16m tmpfs /var/log/authkey
    cp -a /root/audit/. /var/log/authkey
    systemctl start authkey-agent'
undo() {
    on n1 sh -ec 'systemctl stop authkey-agent
        rm -rf /var/log/authkey/filler /root/audit
        cp -a /var/log/authkey /root/audit
        umount /var/log/authkey
        cp -a /root/audit/. /var/log/authkey
        rm -r /root/audit
        systemctl start authkey-agent'
    await_online n1
}
trap undo EXIT

job=$(start_job alice -w n1,n2)
start_peer one n1 step alice "$job" n1
start_peer two n2 step alice "$job" n2
start_peer late n2 step alice "$job" n2
reaches two one

fails_with 'No space left' on n1 cp /dev/zero /var/log/authkey/filler
# The trail's last page has room for a few more records.
is_failing() {
    as bob n1 env FI_PROVIDER=authkey "$PROGRAMS/peer" &>/dev/null || true
    ! on n1 authkey status >/dev/null
}
eventually is_failing
fails_with 'No space left' on n1 authkey status
is_denied late one
audited n2 ".event == \"deny\" and .job == \"$job\" and .reason == \"audit_failed\""
reaches two one
as bob head srun -w n1 true

on n1 rm /var/log/authkey/filler
eventually audited n1 '.event == "audit_gap" and .count > 0'
eventually reaches late one
on n1 authkey audit verify
prints '' on head sinfo -h -t drain -o %N
