# promtool test rules config/prometheus/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a lasting fault fires, and a blip does not
    interval: 1m
    input_series:
      - {series: 'up{job="penstock",instance="a"}', values: 1 0 1 1 0 0 0 0}
      - {series: 'penstock_store_up{instance="a"}', values: 1 0 1 1 0 0 0 0}
      - {series: 'penstock_database_up{instance="a"}', values: 1 0 1 1 0 0 0 0}
      - {series: 'penstock_last_reload_successful{instance="a"}', values: 1 0 1 1 0 0 0 0}
    alert_rule_test:
      - {eval_time: 1m, alertname: PenstockDown}
      - {eval_time: 1m, alertname: PenstockStoreDown}
      - {eval_time: 1m, alertname: PenstockDatabaseDown}
      - {eval_time: 1m, alertname: PenstockReloadFailed}
      - eval_time: 7m
        alertname: PenstockDatabaseDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a can't use its database, so its charges wait and grants fail."}
      - eval_time: 7m
        alertname: PenstockDown
        exp_alerts:
          - exp_labels: {severity: critical, job: penstock, instance: a}
            exp_annotations: {summary: a does not answer scrapes.}
      - eval_time: 7m
        alertname: PenstockStoreDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a can't use Redis, so on_failure decides its requests."}
      - eval_time: 7m
        alertname: PenstockReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a rejected an edit and runs on its old rules. Its log says why.}

  - name: a gateway that keeps other rules fires, and a rolling edit does not
    interval: 1m
    input_series:
      - {series: 'penstock_rules_info{job="p",instance="a",digest="new"}', values: 1+0x8}
      - {series: 'penstock_rules_info{job="p",instance="b",digest="old"}', values: 1 1 stale}
      - {series: 'penstock_rules_info{job="p",instance="b",digest="new"}', values: _ _ 1+0x6}
      - {series: 'penstock_rules_info{job="p",instance="c",digest="old"}', values: 1+0x8}
    alert_rule_test:
      - {eval_time: 6m, alertname: PenstockRulesDiffer}
      - eval_time: 8m
        alertname: PenstockRulesDiffer
        exp_alerts:
          - exp_labels: {severity: warning, job: p, instance: c, digest: old}
            exp_annotations: {summary: c runs other rules than most gateways do.}

  - name: pods under any job fire when one fails and when all are gone, and a replaced pod does not
    interval: 1m
    input_series:
      - {series: 'up{job="pods",instance="old"}', values: 1 1 stale}
      - {series: 'penstock_build_info{job="pods",instance="old"}', values: 1 1 stale}
      - {series: 'up{job="pods",instance="new"}', values: _ _ 1 1 1 1 0 0 0 stale}
      - {series: 'penstock_build_info{job="pods",instance="new"}', values: _ _ 1 1 1 1 stale}
      - {series: 'up{job="pods",instance="another program"}', values: 0+0x14}
    alert_rule_test:
      - {eval_time: 5m, alertname: PenstockDown}
      - eval_time: 8m
        alertname: PenstockDown
        exp_alerts:
          - exp_labels: {severity: critical, job: pods, instance: new}
            exp_annotations: {summary: new does not answer scrapes.}
      - eval_time: 12m
        alertname: PenstockDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No gateway answers scrapes.}

  - name: a change that has long waited for a restart fires
    interval: 1m
    input_series:
      - {series: 'penstock_restart_needed{instance="a"}', values: 1+0x40}
    alert_rule_test:
      - {eval_time: 10m, alertname: PenstockRestartNeeded}
      - eval_time: 35m
        alertname: PenstockRestartNeeded
        exp_alerts:
          - exp_labels: {severity: info, instance: a}
            exp_annotations: {summary: a has a change to its configuration that only a restart applies.}

  - name: a surge of refusals fires, and a steady stream or a trickle does not
    interval: 1m
    input_series:
      - {series: 'penstock_rule_decisions_total{rule="surge",decision="limited"}', values: 0+60x89 5400+1200x20}
      - {series: 'penstock_rule_decisions_total{rule="new",decision="blocked"}', values: _x90 0+1200x20}
      - {series: 'penstock_rule_decisions_total{rule="steady",decision="limited"}', values: 0+1200x110}
      - {series: 'penstock_rule_decisions_total{rule="trickle",decision="limited"}', values: 0+0x89 0+30x20}
      - {series: 'penstock_rule_decisions_total{rule="busy",decision="allowed"}', values: 0+0x89 0+1200x20}
    alert_rule_test:
      - {eval_time: 89m, alertname: PenstockRefusalsSurging}
      - eval_time: 100m
        alertname: PenstockRefusalsSurging
        exp_alerts:
          - exp_labels: {severity: warning, rule: surge}
            exp_annotations: {summary: Rule surge refuses over five times its usual number of requests.}
          - exp_labels: {severity: warning, rule: new}
            exp_annotations: {summary: Rule new refuses over five times its usual number of requests.}

  - name: an upstream with a tenth of errors fires, and one with a hundredth does not
    interval: 1m
    input_series:
      - {series: 'penstock_upstream_responses_total{upstream="sick",code="200"}', values: 0+90x15}
      - {series: 'penstock_upstream_responses_total{upstream="sick",code="502"}', values: 0+10x15}
      - {series: 'penstock_upstream_responses_total{upstream="well",code="404"}', values: 0+99x15}
      - {series: 'penstock_upstream_responses_total{upstream="well",code="500"}', values: 0+1x15}
    alert_rule_test:
      - eval_time: 12m
        alertname: PenstockUpstreamErrors
        exp_alerts:
          - exp_labels: {severity: critical, upstream: sick}
            exp_annotations: {summary: Over 5% of the requests to sick end in a 5xx.}

  - name: shedding fires, unless it hits only the low priority
    interval: 1m
    input_series:
      - {series: 'penstock_capacity_shed_total{upstream="api",priority="normal"}', values: 0+60x15}
      - {series: 'penstock_capacity_shed_total{upstream="api",priority="low"}', values: 0+600x15}
      - {series: 'penstock_capacity_shed_total{upstream="api",priority="high"}', values: 0+0x15}
    alert_rule_test:
      - eval_time: 12m
        alertname: PenstockShedding
        exp_alerts:
          - exp_labels: {severity: warning, upstream: api, priority: normal}
            exp_annotations: {summary: api has no room for all requests of the normal priority.}
