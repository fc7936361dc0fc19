# shellcheck shell=bash
# The authority's full disk ends no job and blocks no revocation, and `status` names it.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"
source "$CHECKOUT/tests/cluster/lib/settings.sh"

state=/var/lib/authkey-authority
on head sh -ec "systemctl stop authkey-authority
    cp -a $state /root/state
    mount -t tmpfs -o size=16m tmpfs $state
    cp -a /root/state/. $state
    rm -r /root/state
    systemctl start authkey-authority"
undo() {
    on head sh -ec "systemctl stop authkey-authority
        rm -f $state/filler
        cp -a $state /root/state
        umount $state
        rm -rf $state/*
        cp -a /root/state/. $state
        rm -r /root/state
        systemctl start authkey-authority"
    reconfigure head ''
}
trap undo EXIT
reconfigure head $'[authority]\nlease = "3s"'

job=$(start_job alice -w n1,n2) first=$(start_job bob -w n1) second=$(start_job bob -w n1)
start_peer one n1 step alice "$job" n1
start_peer two n2 step alice "$job" n2
start_peer first n1 step bob "$first" n1
start_peer second n1 step bob "$second" n1
for peer in first second; do reaches "$peer" "$peer"; done

# Fills the disk, and checks that renewals fail.
is_full() {
    fails_with 'No space left' on head sh -c "cat /dev/zero >>$state/filler" &&
        fails_with 'disk is full' on head authkey status
}
eventually is_full
eventually is_in_grace n1
reaches two one

echo 'a revocation uses the space that was set aside'
on head authkey revoke --job "$first"
is_cut_off first first

echo 'and acts at once even when that is gone'
eventually is_full
fails_with 'the revocation is in force' on head authkey revoke --job "$second"
is_cut_off second second
reaches two one

on head rm "$state/filler"
eventually on head authkey status
on head systemctl kill -s KILL authkey-authority
eventually prints 2 on head sh -c "authkey authority jobs --json | jq 'map(select(.revoked)) | length'"
prints '' records n1 ".event == \"cut\" and .job == \"$job\""
