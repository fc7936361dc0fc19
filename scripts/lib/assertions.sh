# shellcheck shell=bash
# The shell options and assertions of every case, on either test bed.

set -Eeuo pipefail
shopt -s inherit_errexit
trap 'report_error $? "$BASH_COMMAND"' ERR

# report_error STATUS COMMAND: names the command that failed, and each line that led to it.
report_error() {
    local frame line file
    echo "status $1 from: $2" >&2
    for ((frame = 1; frame < ${#BASH_SOURCE[@]}; frame++)); do
        file=${BASH_SOURCE[frame]} line=${BASH_LINENO[frame - 1]}
        echo "    at ${file##*/}:$line" >&2
    done
}

fail() { echo "$*" >&2; exit 1; }

# expect_status STATUS CMD...
expect_status() {
    local status=0
    "${@:2}" || status=$?
    ((status == $1)) || fail "expected status $1, got $status from: ${*:2}"
}
