# shellcheck shell=bash
# Grants are renewed for as long as Slurm lists a job, through a change of its time limit and a rotation
# of the authority's key. They end when Slurm says that the job has.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"
source "$CHECKOUT/tests/cluster/lib/settings.sh"

reconfigure head $'[authority]\nlease = "6s"'
trap 'reconfigure head ""' EXIT

extended=$(start_job alice -w n1,n2 --time 1) unlimited=$(start_job bob -w n1,n2 --time UNLIMITED)
on head scontrol update JobId="$extended" TimeLimit=30
start_peer a1 n1 step alice "$extended" n1
start_peer a2 n2 step alice "$extended" n2
start_peer b1 n1 step bob "$unlimited" n1
start_peer b2 n2 step bob "$unlimited" n2
reaches a1 a2
reaches b1 b2

# A rotation takes three leases. New connections are made all through it.
authority() { on head authkey status --json | jq -r ".authority.$1"; }
old=$(authority key)
on head authkey authority rotate
on head authkey authority rotate 2>&1 | grep 'nothing changed: a rotation is under way'
round=0
until [[ $(authority old_key_trusted_until) == null ]]; do
    start_peer "late$((++round))" n2 in_job_cgroup alice "$extended" n2
    reaches "late$round" a1
    sleep 2
done
[[ $(authority key) != "$old" ]]
((round > 2))
reaches a2 a1
reaches b2 b1
exchange bob "$unlimited"
prints '' records n1 ".event == \"cut\" and (.job | IN(\"$extended\", \"$unlimited\"))"

echo 'a lost epilog'
on n1 sh -c 'cd /usr/lib/authkey/slurm && mv epilog epilog.real && ln -s /bin/true epilog'
trap 'on n1 mv /usr/lib/authkey/slurm/epilog{.real,}; reconfigure head ""' EXIT
on n1 authkey jobs | grep "^$extended "
as alice head scancel "$extended"
eventually audited n1 ".event == \"job_end\" and .job == \"$extended\""
reaches b2 b1
