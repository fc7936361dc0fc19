# shellcheck shell=bash
# A job's end, and its revocation, close its path within 2 s.
source "$CHECKOUT/tests/enforcer/lib/guests.sh"

mark=$PROBES/mark
listen n1

echo 'a job ends'
start_job ending "until [ -e $PROBES/end ]; do sleep 0.3; done; echo >$mark"
stream member n2 n1
flows member
touch "$PROBES/end"
eventually test -e "$mark"
closes_promptly member "$mark"

echo 'a job is revoked'
start_job revoked
resumes member
at n1 sh -c "echo >$mark && authkey revoke --job revoked"
closes_promptly member "$mark"
