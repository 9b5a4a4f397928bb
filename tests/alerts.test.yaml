# promtool test rules tests/alerts.test.yaml. Each alert fires, and keeps quiet in a like case.
rule_files: [../cluster/alerts.yaml]
evaluation_interval: 15s
tests:
  - name: one of two ingresses stops answering
    interval: 15s
    input_series:
      - {series: 'up{job="s",instance="a"}', values: 1x4 0x20}
      - {series: 'sordino_ledger_up{job="s",instance="a"}', values: 1x4 stale}
      - {series: 'up{job="s",instance="b"}', values: 1x25}
      - {series: 'sordino_ledger_up{job="s",instance="b"}', values: 1x25}
      - {series: 'up{job="other",instance="c"}', values: 0x25}
    alert_rule_test: [{alertname: SordinoIngressDown, eval_time: 1m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoIngressDown", alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{job="s",instance="a"}', value: 1}]
  - name: the last target is gone
    interval: 15s
    input_series:
      - {series: 'sordino_ledger_up', values: 1x4 stale}
    alert_rule_test: [{alertname: SordinoIngressDown, eval_time: 1m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoIngressDown", alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{}', value: 1}]
  - name: a pool is empty, beside one that may be
    interval: 15s
    input_series:
      - {series: 'sordino_pool_replicas{pool="p"}', values: 1x4 0x20}
      - {series: 'sordino_pool_replicas_min{pool="p"}', values: 1x25}
      - {series: 'sordino_pool_replicas{pool="idle"}', values: 0x25}
      - {series: 'sordino_pool_replicas_min{pool="idle"}', values: 0x25}
    alert_rule_test: [{alertname: SordinoPoolEmpty, eval_time: 1m30s, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoPoolEmpty", alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{pool="p"}', value: 1}]
  - name: the engine fails, beside tenants' own refusals
    interval: 15s
    input_series:
      - {series: 'sordino_requests_total{pool="p"}', values: 0+10x40}
      - {series: 'sordino_errors_total{pool="p",reason="gave_up"}', values: 0x12 1+2x28}
      - {series: 'sordino_errors_total{pool="p",reason="queries_exhausted"}', values: 0+5x40}
    alert_rule_test: [{alertname: SordinoRequestsFailing, eval_time: 3m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoRequestsFailing", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{pool="p"}', value: 1}]
  - name: a Meter is lost, and Redis's return makes a replica seem so
    interval: 15s
    input_series:
      - {series: 'sordino_processes_lost{component="meter"}', values: 0x4 1x20}
      - {series: 'sordino_processes_lost{component="replica"}', values: 0x3 1 0x20}
    alert_rule_test: [{alertname: SordinoProcessLost, eval_time: 1m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoProcessLost", alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{component="meter"}', value: 1}]
  - name: the count of records falls
    interval: 15s
    input_series:
      - {series: 'sordino_log_records{instance="a"}', values: NaN 10+10x4 NaN 60 20+1x20}
    alert_rule_test: [{alertname: SordinoLedgerLostWrites, eval_time: 1m45s, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoLedgerLostWrites", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{instance="a"}', value: 1}]
  - name: the ledger stays away
    interval: 15s
    input_series:
      - {series: 'sordino_ledger_up', values: 1 0 1 1 1 0x20}
    alert_rule_test: [{alertname: SordinoLedgerDown, eval_time: 1m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoLedgerDown", alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{}', value: 1}]
  - name: an upstream hangs
    interval: 15s
    input_series:
      - {series: 'sordino_pool_replicas_down{pool="p"}', values: 0x4 1x20}
    alert_rule_test: [{alertname: SordinoEngineDown, eval_time: 1m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoEngineDown", alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{pool="p"}', value: 1}]
  - name: records pile up
    interval: 15s
    input_series:
      - {series: 'sordino_log_unsealed_records', values: 0+200x60}
    alert_rule_test: [{alertname: SordinoLogNotSigned, eval_time: 5m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoLogNotSigned", alertstate="firing"})
        eval_time: 8m
        exp_samples: [{labels: '{}', value: 1}]
  - name: a tenant burns its bits
    interval: 15s
    input_series:
      - {series: 'sordino_bits_left_ratio{pool="p",tenant="t"}', values: 1x20 1-0.04x20}
    alert_rule_test: [{alertname: SordinoTenantLowOnBits, eval_time: 5m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoTenantLowOnBits", alertstate="firing"})
        eval_time: 9m
        exp_samples: [{labels: '{pool="p",tenant="t"}', value: 1}]
  - name: a group runs low
    interval: 15s
    input_series:
      - {series: 'sordino_group_bits_left_ratio{group="g"}', values: 0.3x4 0.2x9}
    alert_rule_test: [{alertname: SordinoGroupLowOnBits, eval_time: 1m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoGroupLowOnBits", alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{group="g"}', value: 1}]
  - name: slips go on
    interval: 15s
    input_series:
      - {series: 'sordino_requests_total{pool="p"}', values: 0+10x60}
      - {series: 'sordino_slips_total{pool="p"}', values: 0+1x60}
    alert_rule_test: [{alertname: SordinoPoolSlipping, eval_time: 4m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoPoolSlipping", alertstate="firing"})
        eval_time: 7m
        exp_samples: [{labels: '{pool="p"}', value: 1}]
  - name: many tenants slip
    interval: 15s
    input_series:
      - {series: 'sordino_shared_slips_total{pool="p"}', values: 0+0.1x12 10+10x20}
    alert_rule_test: [{alertname: SordinoPoolOverloaded, eval_time: 3m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoPoolOverloaded", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{pool="p"}', value: 1}]
  - name: a pool runs low
    interval: 15s
    input_series:
      - {series: 'sordino_pool_bits_left_ratio{pool="p"}', values: 0.05x60}
    alert_rule_test: [{alertname: SordinoPoolLowOnBits, eval_time: 4m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoPoolLowOnBits", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{pool="p"}', value: 1}]
  - name: the front stays late
    interval: 15s
    input_series:
      - {series: 'sordino_requests_total{pool="p"}', values: 0+10x60}
      - {series: 'sordino_late_total{pool="p"}', values: 0+5x60}
    alert_rule_test: [{alertname: SordinoFrontLate, eval_time: 9m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoFrontLate", alertstate="firing"})
        eval_time: 12m
        exp_samples: [{labels: '{pool="p"}', value: 1}]
  - name: a flag is raised
    interval: 15s
    input_series:
      - {series: 'sordino_flags_total{pool="p",tenant="t",flag="fast_burn"}', values: 0x4 1x20}
    alert_rule_test: [{alertname: SordinoTenantFlagged, eval_time: 1m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoTenantFlagged", alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{pool="p",tenant="t",flag="fast_burn"}', value: 1}]
  - name: a pool runs low on stall bits, beside a party's bucket that does not
    interval: 15s
    input_series:
      - {series: 'sordino_stall_bits_left_ratio{pool="p"}', values: 0.45x60}
      - {series: 'sordino_stall_bits_left_ratio{pool="p",party="tenant:t"}', values: 0.8x60}
    alert_rule_test: [{alertname: SordinoLowOnStallBits, eval_time: 1m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoLowOnStallBits", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{pool="p"}', value: 1}]
  - name: a model clock pauses, beside one that runs
    interval: 15s
    input_series:
      - {series: 'sordino_pool_clocks_paused{pool="p"}', values: 0x4 1x20}
      - {series: 'sordino_pool_clocks_paused{pool="q"}', values: 0x25}
    alert_rule_test: [{alertname: SordinoClockPaused, eval_time: 1m, exp_alerts: []}]
    promql_expr_test:
      - expr: sum without (alertname, alertstate, severity) (ALERTS{alertname="SordinoClockPaused", alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{pool="p"}', value: 1}]
