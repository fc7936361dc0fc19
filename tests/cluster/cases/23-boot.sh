# shellcheck shell=bash
# A node whose PCRs have changed joins no job, until its new state is allowed beside the old.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"

on head authkey boot record good --node n1
trap 'on head sh -c "authkey boot remove good; authkey boot remove upgraded"' EXIT
before=$(start_job alice -w n1,n2)
start_peer one n1 step alice "$before" n1
start_peer two n2 step alice "$before" n2
reaches one two

tpm_extend n2 4
after=$(start_job alice -w n1,n2)
eventually fails_with 'measured boot' in_job_cgroup alice "$after" n2 "$PROGRAMS/peer"
audited head ".reason == \"pcr_mismatch\" and .job == \"$after\" and .peer_node == \"n2\" and (.detail | test(\"PCR 4\"))"
audited n2 ".reason == \"pcr_mismatch\" and .job == \"$after\""
fails_with 'PCR 4' on n2 authkey status
start_peer unchanged n1 step alice "$after" n1
reaches two one

echo "a restarted agent has to give a quote again"
on n2 systemctl restart authkey-agent
eventually audited head ".reason == \"pcr_mismatch\" and .job == \"$before\" and .peer_node == \"n2\""

on head authkey boot record upgraded --node n2
as bob head "${SRUN[@]}" -w n1,n2 "$PROGRAMS/openmpi4/alltoall"
was_protected $((after + 1)) n1 n2
