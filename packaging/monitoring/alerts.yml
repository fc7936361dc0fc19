# Alert rules for Prometheus. metrics.md describes the metrics.
groups:
  - name: authkey
    rules:
      - alert: AuthkeyAuthorityUnreachable
        expr: authkey_authority_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the authority"
          description: "New jobs wait, and running jobs are cut when their grace ends. Run `authkey status` there."
      - alert: AuthkeyAuthorityMissing
        expr: absent(authkey_database_up)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No instance of the authority gives metrics"
          description: "Run `systemctl status authkey-authority` on its hosts."
      - alert: AuthkeyDatabaseFailing
        expr: authkey_database_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The authority on {{ $labels.instance }} cannot store changes"
          description: "Jobs cannot start. Run `authkey status` there."
      - alert: AuthkeySchedulerFailing
        expr: authkey_scheduler_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Slurm's jobs are not renewed, or the settings for Slurm are wrong"
          description: "Run `authkey status` on {{ $labels.instance }}."
      - alert: AuthkeyJobsInGrace
        expr: authkey_jobs_lapsed > 0 and on (instance) authkey_database_up
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} jobs have not been renewed"
          description: "They are cut when their grace ends. Run `authkey status` on {{ $labels.instance }}."
      - alert: AuthkeyNodesUnhealthy
        expr: authkey_nodes_unhealthy > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes cannot serve jobs"
          description: "Run `authkey node list` on {{ $labels.instance }}."
      - alert: AuthkeyAuditFailing
        expr: authkey_audit_failing == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its audit trail"
          description: "It denies new connections meanwhile. Make room on that disk."
      - alert: AuthkeyClusterAuditFailing
        expr: authkey_cluster_audit_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The authority on {{ $labels.instance }} cannot store the nodes' audit records"
          description: "They wait on the nodes. Run `authkey status` there."
      - alert: AuthkeyEnforcerFailing
        expr: authkey_enforcers_troubled > 0 or authkey_enforcers_online < authkey_enforcers
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "An enforcer is offline, or cannot apply its policy"
          description: "Run `authkey enforcer list` on {{ $labels.instance }}."
      # A counter appears with its first event, which increase() would miss.
      - alert: AuthkeyUnprotectedTraffic
        expr: >-
          sum(
            (authkey_events_total{event="unprotected"} unless authkey_events_total offset 15m)
            or increase(authkey_events_total{event="unprotected"}[15m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "Data has gone around authkey"
          description: "Run `authkey audit --event unprotected --since 1h` on the authority's host."
      - alert: AuthkeyManyDenials
        expr: sum(rate(authkey_events_total{event="deny"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than one connection a second is being denied"
          description: "Run `authkey audit --outcome deny --since 1h` on the authority's host."
