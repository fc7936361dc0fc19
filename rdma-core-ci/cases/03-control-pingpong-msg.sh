# shellcheck shell=bash
# Bare verbs carries checked data between the guests.

over_roce pingpong node1 node2 fi_pingpong -p verbs -e msg -c -I 100 -S 4096
