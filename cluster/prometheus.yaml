# For the machines of launcher.yaml: prometheus --config.file cluster/prometheus.yaml
# It needs ec2:DescribeInstances, and a security group rule that admits it, and no tenant, to
# port 9464. That port takes no key and has no TLS. Add your Alertmanager under `alerting`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: sordino
    # On other machines, list each front node instead, and never a balancer over them:
    #   static_configs: [{targets: ["front-1:9464", "front-2:9464"]}]
    ec2_sd_configs:
      - region: us-west-2
        port: 9464
        filters:
          - {name: "tag:ray-cluster-name", values: [sordino]}
          - {name: "tag:ray-user-node-type", values: [front]}
          - {name: instance-state-name, values: [running]}
