# Prometheus alerting rules. docs/alerts.md has a runbook for each.
groups:
  - name: sordino
    rules:
      - alert: SordinoTenantLowOnBits
        # A request needs about 26 bits to start, so a quarter of a bucket still serves.
        expr: >-
          min by (pool, tenant) (sordino_bits_left_ratio) < 0.25
          or min by (pool, tenant) (predict_linear(sordino_bits_left_ratio[5m], 600)) < 0
        labels: {severity: warning}
        annotations:
          summary: Tenant {{ $labels.tenant }} is about to run out of bits.
          runbook: docs/alerts.md#a-tenant-or-a-group-is-low-on-bits
      - alert: SordinoGroupLowOnBits
        expr: min by (group) (sordino_group_bits_left_ratio) < 0.25
        labels: {severity: warning}
        annotations:
          summary: Budget group {{ $labels.group }} is about to run out of bits.
          runbook: docs/alerts.md#a-tenant-or-a-group-is-low-on-bits
      - alert: SordinoPoolSlipping
        expr: >-
          sum by (pool) (rate(sordino_slips_total[5m]))
          / sum by (pool) (rate(sordino_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Tokens in pool {{ $labels.pool }} miss their due times.
          runbook: docs/alerts.md#a-pool-is-slipping
      - alert: SordinoPoolOverloaded
        expr: >-
          sum by (pool) (increase(sordino_shared_slips_total[5m])) > 10
          or sum by (pool) (increase(sordino_errors_total{reason="pool_overloaded"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} refuses requests, or many of its tenants slip together.
          runbook: docs/alerts.md#a-pool-is-overloaded
      - alert: SordinoEngineDown
        expr: max by (pool) (sordino_pool_replicas_down) > 0
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: An engine or upstream of pool {{ $labels.pool }} hangs or is down.
          runbook: docs/alerts.md#an-engine-is-down
      - alert: SordinoPoolLowOnBits
        expr: min by (pool) (sordino_pool_bits_left_ratio) < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} can pay for few more changes of level, and stays slow.
          runbook: docs/alerts.md#a-pool-is-low-on-bits
      - alert: SordinoLowOnStallBits
        # Below 0.4, grammars and adapters start to wait. An empty `party` is the pool's own bucket.
        expr: min by (pool, party) (sordino_stall_bits_left_ratio) < 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} stalls more often than its stall_bits can pay for.
          runbook: docs/alerts.md#a-pool-is-low-on-stall-bits
      - alert: SordinoClockPaused
        expr: max by (pool) (sordino_pool_clocks_paused) > 0
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: A replica of pool {{ $labels.pool }} cannot pay for its steps, and serves nobody.
          runbook: docs/alerts.md#a-model-clock-is-paused
      - alert: SordinoFrontLate
        expr: >-
          sum by (pool) (rate(sordino_late_total[5m]))
          > 0.05 * sum by (pool) (rate(sordino_requests_total[5m])) + 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The front misses its clock in pool {{ $labels.pool }}, outside the bound.
          runbook: docs/alerts.md#the-front-is-late
      - alert: SordinoTenantFlagged
        expr: sum by (pool, tenant, template, flag) (increase(sordino_flags_total[10m])) > 0
        labels: {severity: info}
        annotations:
          summary: A tenant's traffic looks like probing ({{ $labels.flag }}).
          runbook: docs/alerts.md#a-tenant-is-flagged
      - alert: SordinoIngressDown
        # A target that has served these metrics and no longer answers, or none at all.
        expr: >-
          (up == 0 and on (job, instance) max_over_time(sordino_ledger_up[1d]))
          or absent(sordino_ledger_up)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: An ingress does not answer its scrape.
          runbook: docs/alerts.md#an-ingress-is-down
      - alert: SordinoPoolEmpty
        expr: >-
          max by (pool) (sordino_pool_replicas) == 0
          and max by (pool) (sordino_pool_replicas_min) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} has no replica.
          runbook: docs/alerts.md#a-pool-has-no-replica
      - alert: SordinoRequestsFailing
        expr: >-
          sum by (pool) (rate(sordino_errors_total{reason=~"internal|ledger_unavailable|engine_unavailable|gave_up"}[5m]))
          / sum by (pool) (rate(sordino_requests_total[5m])) > 0.02
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Requests in pool {{ $labels.pool }} fail through no fault of their own.
          runbook: docs/alerts.md#requests-are-failing
      - alert: SordinoProcessLost
        expr: max by (component) (sordino_processes_lost) > 0
        for: 15s
        labels: {severity: warning}
        annotations:
          summary: A process of the {{ $labels.component }} was killed or hangs.
          runbook: docs/alerts.md#a-process-was-lost
      - alert: SordinoLedgerLostWrites
        expr: sordino_log_records < max_over_time(sordino_log_records[1h])
        labels: {severity: critical}
        annotations:
          summary: The ledger holds fewer records than it did.
          runbook: docs/alerts.md#the-ledger-has-lost-writes
      - alert: SordinoLedgerDown
        expr: min(sordino_ledger_up) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: An ingress cannot reach the ledger, and serves nothing.
          runbook: docs/alerts.md#the-ledger-is-down
      - alert: SordinoLogNotSigned
        expr: min(sordino_log_unsealed_records) > 1000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Records wait for a signature.
          runbook: docs/alerts.md#the-log-is-not-being-signed
