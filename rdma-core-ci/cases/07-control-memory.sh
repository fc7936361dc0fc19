# shellcheck shell=bash
# A guest survives using most of its memory, so that a crash in a later case is not the kernel's.

on node1 dd if=/dev/zero of=/dev/null bs=1800M count=1 iflag=fullblock
