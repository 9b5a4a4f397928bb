# Machines on AWS for cluster/cluster.yaml: ray up cluster/launcher.yaml
# Set the image, and put sordino.env and secrets.json beside this file. docs/deployment.md says how.
cluster_name: sordino
max_workers: 12

provider:
  type: aws
  region: us-west-2
  use_internal_ips: true

auth:
  ssh_user: ubuntu

docker:
  image: sordino:0.2.0
  container_name: sordino
  run_options: [--ulimit nofile=65536:65536]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config: {InstanceType: m6i.xlarge}
  front:
    min_workers: 2
    max_workers: 2
    resources: {}
    labels: {sordino/nodes: front}
    node_config: {InstanceType: c6i.xlarge}
  paced:
    min_workers: 2
    max_workers: 8
    resources: {}
    labels: {sordino/nodes: paced}
    node_config: &gpu_machine
      InstanceType: g6e.2xlarge
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}
  dedicated:
    min_workers: 0
    max_workers: 2
    resources: {}
    labels: {sordino/nodes: dedicated}
    node_config: *gpu_machine

file_mounts:
  /etc/sordino/sordino.env: cluster/sordino.env
  /etc/sordino/secrets.json: cluster/secrets.json
  /etc/sordino/cluster.yaml: cluster/cluster.yaml

# The image has everything.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    set -a && . /etc/sordino/sordino.env &&
    ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - set -a && . /etc/sordino/sordino.env && ray start --address=$RAY_HEAD_IP:6379
