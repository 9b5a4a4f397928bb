# For the machines of launcher.yaml: prometheus --config.file cluster/prometheus.yaml
# It needs ec2:DescribeInstances, and a security group rule that admits it, and no tenant, to
# port 9464. Put the value of METRICS_TOKEN in the file metrics-token, and fill in server_name.
# Add your Alertmanager under `alerting`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: sordino
    scheme: https
    authorization: {credentials_file: metrics-token}
    # A name in listen.tls's certificate. If a private authority signed it, add its ca_file.
    tls_config: {server_name: FILL-IN}
    # On other machines, list each front node instead, and never a balancer over them:
    #   static_configs: [{targets: ["front-1:9464", "front-2:9464"]}]
    ec2_sd_configs:
      - region: us-west-2
        port: 9464
        filters:
          - {name: "tag:ray-cluster-name", values: [sordino]}
          - {name: "tag:ray-user-node-type", values: [front]}
          - {name: instance-state-name, values: [running]}
