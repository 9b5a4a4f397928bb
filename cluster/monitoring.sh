#!/bin/sh
# Prints the scrape and the alerts for Prometheus Operator. HOST is a name in listen.tls's certificate:
#   cluster/monitoring.sh HOST | kubectl apply -f -
# Your Prometheus must select both objects. For kube-prometheus-stack, that takes its release's name:
#   kubectl label podmonitor/sordino prometheusrule/sordino release=NAME
set -eu

server_name=${1:?give a host name that the certificate in sordino-tls is for}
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
    - port: operator
      scheme: https
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: sordino-metrics, key: METRICS_TOKEN}
      # If a private authority signed the certificate, add it here as \`ca\`.
      tlsConfig: {serverName: "$server_name"}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: sordino
spec:
$rules
END
