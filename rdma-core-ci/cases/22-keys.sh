# shellcheck shell=bash
# Several keys in a domain, keys across jobs and revocation, where the NIC serves a sleeping process.
# Each guest takes two of the four stacks, unless ALL_STACKS is set.
# time-limit: 1200

if [[ -z ${ALL_STACKS:-} ]]; then
    export NODE1_STACKS='rdm on V2_6,msg on V1_17' NODE2_STACKS='rdm on V1_17,msg on V2_6'
fi
over_roce e2e_on_both 'many_keys:: shared_keys::' revocation::
