# shellcheck shell=bash
# Reads the hosts' audit trails, through `at HOST CMD...`.

# records HOST FILTER: that host's own records for which jq's FILTER holds, one a line. The HOST
# `cluster` gives those that the authority has of the whole cluster, complete or not.
records() {
    if [[ $1 == cluster ]]; then
        at head authkey audit --json 2>/dev/null || (($? == 3))
    else
        at "$1" authkey audit --local --json
    fi | jq -c "select($2)"
}

# audited HOST FILTER
audited() { [[ $(records "$@") ]] || { echo "$1 has no record where $2" >&2; return 1; }; }

# was_protected JOB NODE NODE: both nodes allowed a connection of that job with the other.
was_protected() {
    audited "$2" ".event == \"allow\" and .method == \"tpm\" and .job == \"$1\" and .peer_node == \"$3\""
    audited "$3" ".event == \"allow\" and .method == \"tpm\" and .job == \"$1\" and .peer_node == \"$2\""
}
