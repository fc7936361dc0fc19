# shellcheck shell=bash
# ofi_rxm over verbs carries checked data, by its eager protocol and by rendezvous, which uses RDMA reads.

over_roce pingpong node1 node2 fi_pingpong -p 'verbs;ofi_rxm' -e rdm -c -I 100 -S 64
over_roce pingpong node2 node1 fi_pingpong -p 'verbs;ofi_rxm' -e rdm -c -I 5 -S 1048576
