# shellcheck shell=bash
# The alert rules pass their tests, and a real Prometheus answers each of the dashboard's queries.
source "$CHECKOUT/tests/cluster/lib/authkey.sh"
source "$CHECKOUT/tests/cluster/lib/settings.sh"

programs=$AUTHKEY_DEPS/prometheus/usr/bin
"$programs/promtool" test rules "$CHECKOUT/tests/cluster/alerts-test.yml"

trap 'reconfigure n1 ""; reconfigure head ""' EXIT
reconfigure n1 $'[agent]\nmetrics = "0.0.0.0:9461"'
reconfigure head $'[authority]\nmetrics = "127.0.0.1:9462"'
cat >prometheus.yml <<EOT
global: {scrape_interval: 500ms, evaluation_interval: 500ms}
rule_files: [/usr/share/authkey/alerts.yml]
scrape_configs:
  - job_name: authkey
    static_configs: [{targets: ["127.0.0.1:9462", "n1:9461"]}]
EOT
on head "$programs/prometheus" --config.file "$PWD/prometheus.yml" --storage.tsdb.path /tmp/prometheus \
    --web.listen-address 127.0.0.1:9090 &>prometheus.log &
answer() { on head "$programs/promtool" query instant http://127.0.0.1:9090 "$1"; }
has_answer() { [[ $(answer "$1") == *'=> '* ]] || { echo "no answer to: $1" >&2; return 1; }; }
eventually has_answer 'sum(up) == 2'

# These give the counters that appear only with their first event.
job=$(start_job alice -w n1,n2)
exchange alice "$job"
fails_with 'no job' as bob n1 env FI_PROVIDER=authkey "$PROGRAMS/peer"
step alice "$job" n1 --export=ALL,AUTHKEY_ALLOW_PROVIDERS=tcp true

mapfile -t queries < <(on head jq -r '.panels[].targets[].expr' /usr/share/authkey/dashboard.json)
((${#queries[@]} >= 20))
for query in "${queries[@]}"; do eventually has_answer "$query"; done
has_answer 'max(authkey_nodes_online) == 3'

echo 'each metric that a rule names is one that the services give'
mapfile -t metrics < <(grep -o 'authkey_[a-z_]*' "$CHECKOUT/packaging/monitoring/alerts.yml" | sort -u)
((${#metrics[@]} >= 8))
for metric in "${metrics[@]}"; do has_answer "$metric"; done
eventually has_answer 'ALERTS{alertname="AuthkeyUnprotectedTraffic", alertstate="firing"}'
expect_status 1 has_answer 'ALERTS{severity="critical"}'
