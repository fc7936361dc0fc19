# shellcheck shell=bash
# The packet filter passes its kernel tests: those of tc flower, which the host's kernel may lack, and
# those of nftables again, since its behaviour differs between kernels.
# time-limit: 400

queue_tests "$KERNEL_TESTS" flower_offload:: flower:: nftables:: nftables_alone::
run_queue
