# shellcheck shell=bash
# Queries and manages the enforcers, on either test bed. The test bed supplies `at HOST CMD...`,
# `switch_on DPU` and `switch_off DPU`.

# enforcer_settings: what every DPU's configuration ends with.
enforcer_settings() {
    cat <<EOT
metrics = "127.0.0.1:9461"

[enforcer]
ports = ["pf0hpf"]
networks = ["192.0.2.0/24", "2001:db8::/64"]
allow = [
    { network = "${ADDRESS[head]}/32" },
    { network = "${ADDRESS[storage]}/32", protocol = "tcp", port = 2049, opened-by = "host" },
]
EOT
}

# for_each_dpu FUNCTION: runs FUNCTION DPU NODE for every pair, at the same time.
for_each_dpu() {
    local number pid pids=()
    for number in 1 2 3; do
        "$1" "dpu$number" "n$number" &
        pids+=($!)
    done
    for pid in "${pids[@]}"; do wait "$pid"; done
}

# admit HOST [--enforcer]: pins its TPM at the authority.
admit() {
    local name ek
    read -r name ek _ < <(at "$1" authkey enroll --show "${@:2}")
    at head authkey node admit "$name" --ek "$ek"
}

# bind_port DPU NODE
bind_port() {
    at head authkey enforcer bind "$1" pf0hpf --host "$2" --mac "$(mac "$2")" \
        --address "${ADDRESS[$2]}" --address "$(ipv6 "$2")"
}

# metric DPU PATTERN: the sum of the samples that match, of which there must be one.
metric() {
    at "$1" bash -c 'exec 3<>/dev/tcp/127.0.0.1/9461 && printf "GET /metrics HTTP/1.0\r\n\r\n" >&3 && cat <&3' |
        awk -v pattern="^$2" '$0 ~ pattern { sum += $NF; found = 1 } END { print sum + 0; exit !found }'
}

# await_enforcer DPU: waits until it is connected to the authority and has applied its policy.
await_enforcer() { eventually prints 2 metric "$1" 'authkey_(authority|enforcer)_up'; }

# has_path EVENT DPU JOB
has_path() { eventually audited "$2" ".event == \"$1\" and .job == \"$3\""; }

# dropped DPU DIRECTION REASON CMD...: CMD succeeds, and the DPU's metrics count such drops.
dropped() {
    local samples="authkey_dropped_packets_total.*direction=\"$2\".*reason=\"$3\"" before
    before=$(metric "$1" "$samples") || true
    "${@:4}"
    eventually exceeds "$before" metric "$1" "$samples"
}

# has_drops DPU DIRECTION REASON [SENDER]: its audit trail records such drops.
has_drops() {
    eventually audited "$1" ".event == \"drop\" and .count > 0 and
        (.detail | startswith(\"pf0hpf $2 $3\") and contains(\"${4:-}\"))"
}
