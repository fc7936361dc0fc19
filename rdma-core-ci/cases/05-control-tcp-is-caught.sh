# shellcheck shell=bash
# over_roce fails a transfer that succeeds over tcp.

expect_status "$NOT_OVER_ROCE" over_roce pingpong node1 node2 fi_pingpong -p tcp -e msg -c -I 100 -S 4096
