# Tests of alerts.yml, for `promtool test rules`.
rule_files: [../../packaging/monitoring/alerts.yml]
evaluation_interval: 1m

tests:
  - name: every rule is silent for 30 minutes of health, and fires after that when all fails
    interval: 1m
    input_series:
      - {series: 'authkey_authority_up{instance="a"}', values: '1+0x30 0+0x30'}
      - {series: 'authkey_database_up{instance="a"}', values: '1+0x30 0+0x30'}
      - {series: 'authkey_scheduler_up{instance="a"}', values: '1+0x30 0+0x30'}
      - {series: 'authkey_jobs_lapsed{instance="a"}', values: '0+0x30 3+0x30'}
      - {series: 'authkey_nodes_unhealthy{instance="a"}', values: '0+0x30 2+0x30'}
      - {series: 'authkey_audit_failing{instance="a"}', values: '0+0x30 1+0x30'}
      - {series: 'authkey_cluster_audit_up{instance="a"}', values: '1+0x30 0+0x30'}
      - {series: 'authkey_enforcers{instance="a"}', values: '2+0x30 2+0x30'}
      - {series: 'authkey_enforcers_online{instance="a"}', values: '2+0x30 1+0x30'}
      - {series: 'authkey_enforcers_troubled{instance="a"}', values: '0+0x30 0+0x30'}
      - {series: 'authkey_events_total{instance="a", event="unprotected"}', values: '4+0x30 4+1x30'}
      - {series: 'authkey_events_total{instance="a", event="deny"}', values: '0+6x30 180+600x30'}
    promql_expr_test:
      - eval_time: 30m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: []
      - eval_time: 50m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="AuthkeyAuthorityUnreachable"}', value: 1}
          - {labels: '{alertname="AuthkeyDatabaseFailing"}', value: 1}
          - {labels: '{alertname="AuthkeySchedulerFailing"}', value: 1}
          - {labels: '{alertname="AuthkeyJobsInGrace"}', value: 1}
          - {labels: '{alertname="AuthkeyNodesUnhealthy"}', value: 1}
          - {labels: '{alertname="AuthkeyAuditFailing"}', value: 1}
          - {labels: '{alertname="AuthkeyClusterAuditFailing"}', value: 1}
          - {labels: '{alertname="AuthkeyEnforcerFailing"}', value: 1}
          - {labels: '{alertname="AuthkeyUnprotectedTraffic"}', value: 1}
          - {labels: '{alertname="AuthkeyManyDenials"}', value: 1}

  - name: a short failure is no alert
    interval: 1m
    input_series:
      - {series: 'authkey_authority_up{instance="a"}', values: '1 0 0 1'}
      - {series: 'authkey_database_up{instance="a"}', values: '1 0 0 1'}
      - {series: 'authkey_scheduler_up{instance="a"}', values: '1 0 0 1'}
      - {series: 'authkey_nodes_unhealthy{instance="a"}', values: '0 2 2 0'}
    promql_expr_test:
      - eval_time: 2m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: []

  - name: the first unprotected step is noticed, and so is an authority that has gone
    interval: 1m
    input_series:
      - {series: 'authkey_database_up{instance="a"}', values: '1 stale'}
      - {series: 'authkey_events_total{instance="a", event="unprotected"}', values: '_x20 1+0x30'}
    promql_expr_test:
      - eval_time: 21m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="AuthkeyAuthorityMissing"}', value: 1}
          - {labels: '{alertname="AuthkeyUnprotectedTraffic"}', value: 1}
      - eval_time: 45m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="AuthkeyAuthorityMissing"}', value: 1}
