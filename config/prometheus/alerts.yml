groups:
  - name: penstock
    rules:
      - alert: PenstockDown
        expr: up{job="penstock"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: PenstockStoreDown
        expr: penstock_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't use Redis, so on_failure decides its requests."

      - alert: PenstockReloadFailed
        expr: penstock_last_reload_successful == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejected an edit and runs on its old rules. Its log says why."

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
