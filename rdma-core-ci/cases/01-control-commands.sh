# shellcheck shell=bash disable=SC2016
# `on` and `guest-rsh` carry arguments, output, status and signals faithfully.

[[ $(on node1 uname -n) == node1 && $(on node2 uname -n) == node2 ]] || fail "wrong host names"

awkward=('two words' '' '$HOME' "it's" $'line\nbreak' '*')
[[ $(on node1 printf '<%s>' "${awkward[@]}") == "$(printf '<%s>' "${awkward[@]}")" ]] ||
    fail "arguments changed on the way"

expect_status 7 on node2 sh -c 'echo out; echo err >&2; exit 7' >"$SCRATCH/out" 2>"$SCRATCH/err"
[[ $(<"$SCRATCH/out") == out && $(on node1 cat "$SCRATCH/err") == err ]] || fail "output was lost"

on node1 sh -c 'echo started; exec sleep 600' >"$SCRATCH/sleeper" &
sleeper=$!
until [[ -s $SCRATCH/sleeper ]]; do sleep 0.05; done
kill "$sleeper"
expect_status 143 wait "$sleeper"

[[ $(on node1 env GUEST_RSH_PREFIX='env MARK="a b"' guest-rsh node2 'true;' echo '$MARK $HOSTNAME') == \
    'a b node2' ]] || fail "guest-rsh lost its prefix or its command"
