# shellcheck shell=bash disable=SC2154
# fi_pingpong runs between the guests, each with its own TPM. No core is named: verbs is the default.

for type in msg rdm; do
    job_command "pingpong-$type"
    over_roce pingpong node1 node2 "${job[@]}" fi_pingpong -p authkey -e "$type" -c -I 20 -S 65536
    expect_proved "pingpong-$type"
done
