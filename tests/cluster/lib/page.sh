# shellcheck shell=bash
# Runs the commands of a page of documentation.

# run_block 'WHERE [as USER]' SCRIPT
run_block() {
    local host hosts user
    [[ $1 =~ ^([a-z0-9]+)(\ as\ ([a-z]+))?$ ]] || fail "expected 'on: WHERE [as USER]', got 'on: $1'"
    user=${BASH_REMATCH[3]:-root}
    case ${BASH_REMATCH[1]} in
    all) hosts=(head "${NODES[@]}") ;;
    nodes) hosts=("${NODES[@]}") ;;
    *) hosts=("${BASH_REMATCH[1]}") ;;
    esac
    for host in "${hosts[@]}"; do
        printf '== %s@%s\n%s' "$user" "$host" "$2"
        (cd "$SETUP" && as "$user" "$host" bash -e -c "$2") </dev/null || fail "that block failed on $host"
    done
}

# run_page [PAGE]: runs, in order, each sh block that follows a comment such as <!-- on: head -->.
run_page() {
    local page=${1:-$CHECKOUT/docs/cluster.md} line where='' script='' inside=false blocks=0
    local marker='^ *<!-- *on: *(.*[^ ]) *-->$' fence='^( *)```sh$' indent=''
    while IFS= read -r line || [[ $line ]]; do
        if $inside && [[ $line == "$indent"'```' ]]; then
            run_block "$where" "$script"
            where='' script='' inside=false blocks=$((blocks + 1))
        elif $inside; then
            script+=${line#"$indent"}$'\n'
        elif [[ $where && $line =~ $fence ]]; then
            inside=true indent=${BASH_REMATCH[1]}
        elif [[ $where && $line ]]; then
            break
        elif [[ $line =~ $marker ]]; then
            where=${BASH_REMATCH[1]}
        fi
    done <"$page"
    [[ -z $where ]] || fail "$page: no whole sh block follows 'on: $where'"
    ((blocks)) || fail "$page has no block marked with a comment such as <!-- on: head -->"
}
