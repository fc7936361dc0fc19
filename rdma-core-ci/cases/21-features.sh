# shellcheck shell=bash
# Everything that verbs and rxm offer works through the gate, and keys are checked as on tcp.
# time-limit: 600

over_roce e2e_on_both 'features:: --skip libfabric_2_6' 'libfabric_2_6 keys:: --skip _keys:: --skip examples::'
