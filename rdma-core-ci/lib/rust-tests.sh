# shellcheck shell=bash
# Runs Rust tests in the guests. A case queues the tests, and each guest takes the next one when it is free.

readonly RUST_TEST_TIMEOUT=240

# These have one entry for each queued test.
queued_programs=() queued_names=() queued_stacks=()

# queue_tests PROGRAM PATTERN...: queues the tests whose names start with each regular expression, unless
# they are already queued. Each PATTERN must add a test, so that renaming tests can't drop them unnoticed.
queue_tests() {
    local names pattern name count
    names=$("$1" --list | sed -n 's/: test$//p' | grep -v on_tcp)
    for pattern in "${@:2}"; do
        count=${#queued_names[@]}
        for name in $names; do
            [[ $name =~ ^($pattern) && " ${queued_names[*]} " != *" $name "* ]] || continue
            queued_programs+=("$1") queued_names+=("$name") queued_stacks+=("${stacks:-}")
        done
        ((${#queued_names[@]} > count)) || fail "${1##*/} has no further test that matches $pattern"
    done
}

# queue_e2e [--on STACKS] PATTERN...: queues tests of tests/e2e. They run on those stacks alone, unless
# FULL is set.
queue_e2e() {
    local stacks=
    if [[ $1 == --on ]]; then
        [[ ${FULL:-} ]] || stacks=$2
        shift 2
    fi
    queue_tests "$E2E" "$@"
}

# run_test NODE INDEX: runs that queued test, on verbs and the guest's TPM.
run_test() {
    local address=${1^^} name=${queued_names[$2]} start=$SECONDS output
    if output=$(on "$1" env AUTHKEY_TEST_CORE=verbs "AUTHKEY_TEST_ADDR=${!address}" \
        AUTHKEY_TEST_TPM=/dev/tpmrm0 "AUTHKEY_TEST_SWTPM=${OTHER_TPM:-}" \
        "AUTHKEY_TEST_STACKS=${queued_stacks[$2]}" timeout --verbose -k 5 "$RUST_TEST_TIMEOUT" \
        "${queued_programs[$2]}" --include-ignored --exact "$name" 2>&1) &&
        [[ $output == *'test result: ok. 1 passed'* ]]; then
        echo "$name passed on $1 in $((SECONDS - start)) s"
    else
        printf '%s\n' "$name FAILED on $1" "$output"
        return 1
    fi
}

# take_tests NODE CLAIMS: runs each queued test that the other guest hasn't claimed in the folder CLAIMS.
take_tests() {
    local index status=0
    for index in "${!queued_names[@]}"; do
        mkdir "$2/$index" 2>/dev/null || continue
        run_test "$1" "$index" || status=1
    done
    return "$status"
}

# run_queue [--alongside]: runs the queued tests on both guests. With --alongside, node2 runs the first
# one at the same time as its others, which suits a test that mostly sleeps.
run_queue() {
    local claims node pid pids=() status=0
    claims=$(mktemp -d -p "$SCRATCH")
    if [[ ${1:-} == --alongside ]]; then
        mkdir "$claims/0"
        run_test node2 0 &
        pids+=($!)
    fi
    for node in node1 node2; do
        take_tests "$node" "$claims" &
        pids+=($!)
    done
    for pid in "${pids[@]}"; do wait "$pid" || status=1; done
    [[ $(find "$claims" -mindepth 1 | wc -l) == "${#queued_names[@]}" ]] || fail "some tests were not run"
    return "$status"
}
