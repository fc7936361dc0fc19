# shellcheck shell=bash
# Several keys in a domain, keys across jobs and revocation, where the NIC serves a sleeping process.
# time-limit: 1200

stacks 'rdm on V2_6' 'msg on V1_17'
over_roce e2e_on_both 'many_keys:: shared_keys::' revocation::
