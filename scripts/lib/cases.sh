# shellcheck shell=bash
# Selects, runs and counts the cases of a test bed. rdma-core-ci/run and tests/cluster/run include this.
# They define `say` and `die`, and $here, the folder that holds their cases/ and lib/case.sh.

: "${here:?}"
readonly DEFAULT_CASE_TIMEOUT=120 SEED=${TEST_SEED:-1}

cases=()
passed=0
failed=0
case_pid=

# select_cases NAME...: adds to `cases`. A NAME is that of a case, or the path of a case or of a folder.
select_cases() {
    local name file found
    for name; do
        if [[ $name == */* && -d $name ]]; then
            mapfile -t found < <(find "$(realpath "$name")" -name '[0-9][0-9]-*.sh' | LC_ALL=C sort)
            ((${#found[@]})) || die "there is no case in $name."
            cases+=("${found[@]}")
            continue
        fi
        for file in "$here/cases/${name%.sh}.sh" "$here"/cases/[0-9][0-9]-"$name".sh "$name" ""; do
            [[ -f $file ]] && break
        done
        [[ $file ]] || die "no case named '$name'. The cases are in $here/cases."
        cases+=("$(realpath "$file")")
    done
}

is_control() { [[ ${1##*/} == *-control-* ]]; }

# `timeout` leads a process group, which holds whatever the case left in the background.
end_case() {
    [[ -z $case_pid ]] || kill -KILL -- "-$case_pid" 2>/dev/null || true
    case_pid=
}

# run_case FILE FOLDER LOGS: runs the case in FOLDER, logs it in the folder LOGS, and counts its result.
# The caller must then call end_case.
run_case() {
    local file=$1 name log limit seed status=0 start=$SECONDS
    name=$(basename "$file" .sh)
    [[ $file == "$here"/cases/* ]] || name=$(basename "${file%/*}")/$name
    log=$3/${name//\//-}.log
    limit=$(sed -n 's/^# time-limit: \([0-9]\+\)$/\1/p' "$file")
    limit=${limit:-$DEFAULT_CASE_TIMEOUT}
    # Each case gets random numbers of its own, which are the same in every run with this seed.
    read -r seed _ < <(cksum <<<"$SEED $name")

    # shellcheck disable=SC2016 # the case's shell expands these
    (cd "$2" && exec setpriv --pdeathsig TERM timeout -k 5 "$limit" \
        bash -c 'RANDOM=$2; source "$1"; source "$0"' "$file" "$here/lib/case.sh" "$seed") </dev/null &>"$log" &
    case_pid=$!
    wait "$case_pid" || status=$?

    if ((status == 0)); then
        passed=$((passed + 1))
        echo "PASS $name ($((SECONDS - start)) s)"
        [[ -z ${VERBOSE:-} ]] || sed 's/^/    /' "$log"
        return 0
    fi
    failed=$((failed + 1))
    ((SECONDS - start < limit)) || status="over its limit of $limit s"
    echo "FAIL $name ($((SECONDS - start)) s, status: $status, TEST_SEED=$SEED)"
    sed 's/^/    /' "$log"
    return 1
}

# at_exit FUNCTION: when the runner ends, for any reason, FUNCTION stops the test bed, and then the
# totals are printed. FUNCTION can read `failed`, and its own failure counts as one more.
at_exit() {
    stop_test_bed=$1
    trap end_run EXIT
    trap 'exit 129' HUP
    trap 'exit 130' INT
    trap 'exit 143' TERM
}

end_run() {
    local status=$? skipped
    trap '' INT TERM HUP PIPE
    set +e
    [[ -z $case_pid ]] || failed=$((failed + 1))
    end_case
    # A run that was interrupted, or never reached a case, must not look like a success.
    ((status == 0 || failed)) || failed=1
    "$stop_test_bed" || failed=$((failed + 1))
    ((status || !failed)) || status=1

    skipped=$((${#cases[@]} - passed - failed))
    ((skipped <= 0)) || say "$skipped more not run"
    echo "$passed passed, $failed failed"
    exit "$status"
}
