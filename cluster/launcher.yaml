# Machines on AWS for cluster/cluster.yaml: ray up cluster/launcher.yaml
# Set docker.image and ImageId, and put sordino.env, secrets.json, tls.crt and tls.key beside this
# file. docs/deployment.md says what they hold.
cluster_name: sordino
auth_mode: token  # ray up gives your token to each node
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
    node_config:
      InstanceType: m6i.xlarge
      # Ray's default is an Ubuntu 18.04 image, from before the driver that torch needs. Fill in
      # the id that this prints. A fixed id keeps all of a pool's machines on one driver.
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
      #     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &machine_image FILL-IN
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}
  front:
    min_workers: 2
    max_workers: 2
    resources: {}
    labels: {sordino/nodes: front}
    node_config: {InstanceType: c6i.xlarge, ImageId: *machine_image, BlockDeviceMappings: *disk}
  paced:
    min_workers: 2
    max_workers: 8
    resources: {}
    labels: {sordino/nodes: paced}
    # Ray only picks NVIDIA's runtime, which gives this image no GPU unless asked.
    docker: &gpu_container
      worker_run_options: [--gpus all]
    node_config: &gpu_machine
      InstanceType: g6e.2xlarge
      ImageId: *machine_image
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}
  dedicated:
    min_workers: 0
    max_workers: 2
    resources: {}
    labels: {sordino/nodes: dedicated}
    docker: *gpu_container
    node_config: *gpu_machine

file_mounts:
  /etc/sordino/sordino.env: cluster/sordino.env
  /etc/sordino/secrets.json: cluster/secrets.json
  /etc/sordino/tls.crt: cluster/tls.crt
  /etc/sordino/tls.key: cluster/tls.key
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
