# A Ray cluster on AWS for reshard. From the root of a checkout:  ray up cluster.yaml
# First prepare the account, push the GPU image and set the region to the buckets'. docs/clusters.md has the steps.
cluster_name: reshard
auth_mode: token # `ray up` sends ~/.ray/auth_token to every node
max_workers: 18
upscaling_speed: 16 # all the movers at once: a conversion takes minutes
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py312-cpu
  container_name: ray
  run_options: ["--ulimit nofile=65536:65536"]
  head_run_options: ["--env RESHARD_WAIT_SECONDS=1800"] # a verifier has to boot, and pull a large image

head_node_type: head
available_node_types:
  head: # plans and hands out work; no tensor passes through it
    resources: { CPU: 0 }
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      IamInstanceProfile: { Name: reshard-head }
      BlockDeviceMappings: &disk
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 150, VolumeType: gp3 } }
      MetadataOptions: &metadata { HttpTokens: required, HttpPutResponseHopLimit: 2 }

  mover: # 32 CPUs, 64 GiB, 50 Gbit/s. Losing one costs only the units that it held
    min_workers: 0
    max_workers: 16
    resources: { CPU: 32 }
    node_config:
      InstanceType: c6in.8xlarge
      InstanceMarketOptions: { MarketType: spot }
      ImageId: *image
      IamInstanceProfile: { Name: reshard-worker }
      BlockDeviceMappings: *disk
      MetadataOptions: *metadata

  verifier: # 8 x H100 80 GB, started only by a forward check. On demand, since losing one fails the whole group
    min_workers: 0
    max_workers: 2
    resources: { CPU: 192, GPU: 8 }
    labels: { reshard/role: verifier } # so that the autoscaler never launches one for a mover
    docker:
      worker_image: 123456789012.dkr.ecr.us-west-2.amazonaws.com/reshard:gpu # from deploy/Dockerfile
    initialization_commands:
      - >-
        aws ecr get-login-password --region us-west-2 |
        docker login --username AWS --password-stdin 123456789012.dkr.ecr.us-west-2.amazonaws.com
    worker_setup_commands: # the image has every package and a compiler, so this only puts the checkout's reshard in it
      - pip install --constraint /tmp/reshard/constraints.txt '/tmp/reshard[verify]' boto3
      # The constraints have 0.16, which cannot run Granite or the newest families. See deploy/Dockerfile.
      - pip install --no-deps megatron-core==0.21.0
      - &require_kernels python -I -c 'import reshard.kernels._native'
    node_config:
      InstanceType: p5.48xlarge
      ImageId: *image
      IamInstanceProfile: { Name: reshard-worker }
      BlockDeviceMappings: *disk
      MetadataOptions: *metadata

file_mounts:
  /tmp/reshard: .
rsync_exclude: ["**/.git", "**/.venv*", "**/.tools", "out", "build"]

# The image's boto3, which the autoscaler needs, is too old for our botocore. The constraints name one that fits, and
# give a node that starts next week the versions that the head has.
# The image has no compiler. pip succeeds without one, but the kernels then run in numpy, at a fifth of the speed at
# worst. So the last line fails unless they were built.
setup_commands: []
head_setup_commands: &install
  - sudo apt-get update
  - sudo apt-get install --yes --no-install-recommends gcc libc6-dev
  - pip install --constraint /tmp/reshard/constraints.txt /tmp/reshard boto3
  - *require_kernels
worker_setup_commands: *install

# The dashboard takes jobs, so it listens on loopback only. Reach it with `ray dashboard cluster.yaml`.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
