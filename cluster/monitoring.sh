#!/bin/sh
# Prints the scrape and the alerts for Prometheus Operator: cluster/monitoring.sh | kubectl apply -f -
# Your Prometheus must select both objects. For kube-prometheus-stack, that takes its release's name:
#   kubectl label podmonitor/sordino prometheusrule/sordino release=NAME
set -eu

rules=$(sed 's/^/  /' "$(dirname "$0")/alerts.yaml")

cat <<END
# By pod, since sordino-api does not carry the metrics' port.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sordino
spec:
  selector:
    matchLabels: {app.kubernetes.io/part-of: sordino, app.kubernetes.io/component: front}
  jobLabel: app.kubernetes.io/part-of
  podMetricsEndpoints:
    # This port takes no key, and listen.tls does not cover it.
    - {port: operator, scheme: http, path: /metrics, interval: 15s}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: sordino
spec:
$rules
END
