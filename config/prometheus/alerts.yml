groups:
  - name: penstock
    rules:
      # A gateway is known by the metrics that it gave, since its job may have any name. A pod that is gone has no `up`
      # at all, so the last line fires when no gateway is left.
      - alert: PenstockDown
        expr: |
          up{job="penstock"} == 0
          or (up == 0 and on (job, instance) last_over_time(penstock_build_info[1h]))
          or on () absent(penstock_build_info)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ with $labels.instance }}{{ . }} does not answer{{ else }}No gateway answers{{ end }} scrapes."

      - alert: PenstockStoreDown
        expr: penstock_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't use Redis, so on_failure decides its requests."

      - alert: PenstockDatabaseDown
        expr: penstock_database_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't use its database, so its charges wait and grants fail."

      - alert: PenstockReloadFailed
        expr: penstock_last_reload_successful == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejected an edit and runs on its old rules. Its log says why."

      # The odd ones out among a job's gateways. If they are evenly split, all are.
      - alert: PenstockRulesDiffer
        expr: |
          penstock_rules_info unless on (job, digest)
            (count by (job, digest) (penstock_rules_info) > on (job) group_left count by (job) (penstock_rules_info) / 2)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs other rules than most gateways do."

      - alert: PenstockRestartNeeded
        expr: penstock_restart_needed == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} has a change to its configuration that only a restart applies."

      # A rule that always refuses a lot is doing its job, so the hour before is the yardstick.
      # A rule too new to have one is held to the floor alone.
      - alert: PenstockRefusalsSurging
        expr: |
          sum by (rule) (rate(penstock_rule_decisions_total{decision=~"limited|blocked"}[5m])) > 1
          unless
          sum by (rule) (rate(penstock_rule_decisions_total{decision=~"limited|blocked"}[5m]))
            <= 5 * sum by (rule) (rate(penstock_rule_decisions_total{decision=~"limited|blocked"}[1h] offset 15m))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Rule {{ $labels.rule }} refuses over five times its usual number of requests."

      - alert: PenstockUpstreamErrors
        expr: |
          sum by (upstream) (rate(penstock_upstream_responses_total{code=~"5.."}[5m]))
            / sum by (upstream) (rate(penstock_upstream_responses_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.upstream }} end in a 5xx."

      # Requests of the low priority are meant to give way.
      - alert: PenstockShedding
        expr: sum by (upstream, priority) (rate(penstock_capacity_shed_total{priority!="low"}[2m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} has no room for all requests of the {{ $labels.priority }} priority."
