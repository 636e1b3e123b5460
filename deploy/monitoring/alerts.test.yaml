# promtool test rules alerts.test.yaml
# All is well for five minutes, and then it is not.
rule_files: [alerts.yaml]
tests:
  - name: one agent dies, and later the last
    interval: 1m
    input_series:
      - {series: 'penstock_problems{instance="a"}', values: 0x4 stale}
      - {series: 'penstock_problems{instance="b"}', values: 0x14 stale}
    alert_rule_test:
      - {eval_time: 16m, alertname: PenstockNoAgent}
      - eval_time: 17m
        alertname: PenstockNoAgent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No agent answers, so nothing fails over and no change is followed."
              description: "See the agents' logs, and whether Prometheus reaches their metrics address."
      # These are plain hosts.
      - {eval_time: 14m, alertname: PenstockNoController}
  - name: one controller dies, and later the last, with no agent left
    interval: 1m
    input_series:
      - {series: 'penstock_controller_leader{instance="a"}', values: 1x4 stale}
      - {series: 'penstock_controller_leader{instance="b"}', values: 0x4 1x9 stale}
    alert_rule_test:
      - {eval_time: 19m, alertname: PenstockNoController}
      - eval_time: 20m
        alertname: PenstockNoController
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No controller answers, so new Services get no address."
              description: "See the controllers' logs, and whether Prometheus reaches their metrics address."
  - name: a cluster's controller has never started
    interval: 1m
    input_series:
      - {series: 'penstock_problems{instance="a",pod="penstock-agent-a"}', values: 0x25}
    alert_rule_test:
      - eval_time: 24m
        alertname: PenstockNoController
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No controller answers, so new Services get no address."
              description: "See the controllers' logs, and whether Prometheus reaches their metrics address."
  - interval: 1m
    input_series:
      - {series: 'penstock_peer_up{instance="a",node="n2",part="agent"}', values: 1x4 0x20}
      - {series: 'penstock_peer_up{instance="a",node="n2",part="datapath"}', values: 1x25}
    alert_rule_test:
      - {eval_time: 5m, alertname: PenstockAgentDown}
      - eval_time: 24m
        alertname: PenstockAgentDown
        exp_alerts:
          - exp_labels: {node: n2, severity: warning}
            exp_annotations:
              summary: "The agent of n2 is silent, though the node still forwards."
              description: "Start its agent, or open the membership port."
  - interval: 1m
    input_series:
      - {series: 'penstock_peer_up{instance="a",node="n2",part="datapath"}', values: 1x4 0x20}
      - {series: 'penstock_peer_up{instance="a",node="never",part="datapath"}', values: 0x25}
    alert_rule_test:
      - {eval_time: 5m, alertname: PenstockNodeDown}
      - eval_time: 24m
        alertname: PenstockNodeDown
        exp_alerts:
          - exp_labels: {node: n2, severity: critical}
            exp_annotations:
              summary: "Some nodes do not reach n2 through the tunnel."
              description: "Run `penstock doctor`."
  - interval: 1m
    input_series:
      - {series: 'penstock_service_degraded{instance="a",namespace="shop",service="web",reason="NoEndpoints"}', values: _x5 1x20}
      - {series: 'penstock_service_degraded{instance="b",namespace="shop",service="web",reason="NoEndpoints"}', values: _x5 1x20}
      - {series: 'penstock_service_degraded{instance="a",namespace="shop",service="mended",reason="NoEndpoints"}', values: _x5 1x9 stale}
    alert_rule_test:
      - {eval_time: 5m, alertname: PenstockServiceDegraded}
      - eval_time: 24m
        alertname: PenstockServiceDegraded
        exp_alerts:
          - exp_labels: {namespace: shop, service: web, reason: NoEndpoints, severity: warning}
            exp_annotations:
              summary: "Service shop/web has an address and serves nobody: NoEndpoints."
              description: "`penstock status` gives the fix."
  - interval: 1m
    input_series:
      - {series: 'penstock_services{instance="a",verdict="refused"}', values: 0x4 1x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: PenstockServiceRefused}
      - eval_time: 24m
        alertname: PenstockServiceRefused
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The latest version of a Service is refused."
              description: "`penstock status` names the key."
  - interval: 1m
    input_series:
      - {series: 'penstock_flows{instance="a",table="established"}', values: 800x4 801x20}
      - {series: 'penstock_flow_limit{instance="a",table="established"}', values: 1000x25}
    alert_rule_test:
      - {eval_time: 5m, alertname: PenstockFlowTableFilling}
      - eval_time: 24m
        alertname: PenstockFlowTableFilling
        exp_alerts:
          - exp_labels: {instance: a, table: established, severity: warning}
            exp_annotations:
              summary: "The table of flows on a is over 80% full."
              description: "Raise --max-flows."
  - interval: 1m
    input_series:
      - {series: 'penstock_slots{instance="a",table="pages"}', values: 80x4 90x20}
      - {series: 'penstock_slot_limit{instance="a",table="pages"}', values: 100x25}
    alert_rule_test:
      - {eval_time: 5m, alertname: PenstockTablesFilling}
      - eval_time: 24m
        alertname: PenstockTablesFilling
        exp_alerts:
          - exp_labels: {instance: a, table: pages, severity: warning}
            exp_annotations:
              summary: "The pages on a are over 80% used."
              description: "Raise its limit: --max-frontends, --max-backends or --table-memory."
  - interval: 1m
    input_series:
      - {series: 'penstock_drops_total{instance="a",reason="no_next_hop"}', values: 0x4 600+600x20}
      - {series: 'penstock_drops_total{instance="a",reason="closed_port"}', values: 0+6000x25}
    alert_rule_test:
      - {eval_time: 5m, alertname: PenstockDropping}
      - eval_time: 24m
        alertname: PenstockDropping
        exp_alerts:
          - exp_labels: {instance: a, reason: no_next_hop, severity: warning}
            exp_annotations:
              summary: "a drops packets: no_next_hop."
              description: "`penstock capture --drops` shows them."
  - interval: 1m
    input_series:
      - {series: 'penstock_objects_stale_seconds{instance="a"}', values: 0x4 60+60x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: PenstockObjectsStale}
      - eval_time: 24m
        alertname: PenstockObjectsStale
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "a has not heard from the API server for five minutes."
              description: "It serves what it last read."
  - interval: 1m
    input_series:
      - {series: 'penstock_problems{instance="a"}', values: 0x4 1x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: PenstockProblems}
      - eval_time: 24m
        alertname: PenstockProblems
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The agent at a has problems."
              description: "`penstock status` lists them."
  - interval: 1m
    input_series:
      - {series: 'penstock_controller_leader{instance="a"}', values: 1x4 0x20}
      - {series: 'penstock_controller_leader{instance="b"}', values: 0x25}
    alert_rule_test:
      - {eval_time: 5m, alertname: PenstockNoLeader}
      - eval_time: 24m
        alertname: PenstockNoLeader
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No controller leads, so new Services get no address."
              description: "See the controllers' logs."
  - interval: 1m
    input_series:
      - {series: 'penstock_controller_pool_addresses{instance="a",pool="lan",state="free"}', values: 10x4 9x20}
      - {series: 'penstock_controller_pool_addresses{instance="a",pool="lan",state="used"}', values: 90x4 91x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: PenstockPoolFilling}
      - eval_time: 24m
        alertname: PenstockPoolFilling
        exp_alerts:
          - exp_labels: {pool: lan, severity: warning}
            exp_annotations:
              summary: "Pool lan has under a tenth of its addresses left."
              description: "Add addresses to it."
