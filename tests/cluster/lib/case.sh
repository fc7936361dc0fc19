# shellcheck shell=bash source-path=SCRIPTDIR
# What every case starts with. README.md describes it.

source "$CHECKOUT/scripts/lib/assertions.sh"
source "$CHECKOUT/tests/cluster/lib/hosts.sh"
source "$CHECKOUT/tests/cluster/lib/page.sh"
use_cluster "$AUTHKEY_CLUSTER"

# as USER HOST CMD...
as() { on --user "$@"; }

# job_is STATE JOB: STATE is squeue's, such as RUNNING or COMPLETED.
job_is() { prints "$1" on head squeue -h -t all -j "$2" -o %T; }
