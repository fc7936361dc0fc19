# shellcheck shell=bash
# The programs of examples/ and their controls, on verbs, with both versions of libfabric.
# time-limit: 600

over_roce e2e_on_both 'examples::server_on_libfabric_1_17 examples::viewer_on_libfabric_2_6' \
    'examples::server_on_libfabric_2_6 examples::viewer_on_libfabric_1_17'
