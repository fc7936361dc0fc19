# shellcheck shell=bash
# Several keys in a domain, keys across jobs and revocation, where the NIC serves a sleeping process.
# time-limit: 900

over_roce e2e_on_both many_keys:: 'shared_keys:: revocation::'
