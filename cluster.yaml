# A Ray cluster on AWS for vistaray. docs/cluster.md goes from `ray up` to `ray down`.
# Before the first `ray up`, create the stack in cluster/aws.yaml and fill in the three lines
# marked EDIT.
cluster_name: vistaray
max_workers: 12
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  container_name: ray
  pull_before_run: true
  image: rayproject/ray:2.61.0-py311-cpu
  run_options:
    - --ulimit nofile=65536:65536
    - -e VISTARAY_BUCKET=my-vistaray-bucket  # EDIT: the stack's Bucket
    # The default torch cannot be imported without its CUDA wheels, which CPU nodes do not need.
    - -e CPU_TORCH_INDEX=  # EDIT: the --index-url that PyTorch's install page gives for CPU
    # Only a job's driver talks to MLflow, and drivers run on the head.
    - -e MLFLOW_TRACKING_URI=http://127.0.0.1:5000
    - -e RAY_USAGE_STATS_ENABLED=0
    - -e RAY_USAGE_STATS_REPORT_URL=disabled
    - -e MLFLOW_DISABLE_TELEMETRY=true

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # drivers only, so that work always goes to workers
    node_config:
      InstanceType: m7i.2xlarge
      # This image has Docker, and a driver new enough for CUDA 13. Ray's default has not.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      # With a group of our own, Ray does not open SSH to everyone.
      SecurityGroupIds: &groups [sg-00000000000000000]  # EDIT: the stack's SecurityGroup
      IamInstanceProfile: {Name: vistaray-head}
      MetadataOptions: &metadata {HttpTokens: required}
      BlockDeviceMappings: &disk
        # A node without NVMe keeps its copy of the table's features here: see docs/store.md.
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    docker:
      worker_image: rayproject/ray:2.61.0-py311-cu130
      worker_run_options:
        - --gpus all
        # Features are staged in TMPDIR. Ray's sockets stay in /tmp, where the head has them.
        - -v /opt/dlami/nvme/vistaray:/scratch
        - -e TMPDIR=/scratch
        - -e RAY_TMPDIR=/tmp
    initialization_commands:
      # The image mounts the instance's NVMe disk there while it boots.
      - timeout 120 sh -c 'until mountpoint -q /opt/dlami/nvme; do sleep 1; done' || echo 'No NVMe disk is mounted, so features are staged on the root disk.'
      - sudo install -d -m 1777 /opt/dlami/nvme/vistaray
    worker_setup_commands:  # in place of those below, so torch comes with CUDA
      - &install >-
        cd ~/setup &&
        python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > /tmp/requirements.txt &&
        pip install --quiet -r /tmp/requirements.txt -c constraints.txt
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      SecurityGroupIds: *groups
      IamInstanceProfile: {Name: vistaray-worker}
      MetadataOptions: *metadata
      BlockDeviceMappings: *disk
  decode:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: c7a.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      SecurityGroupIds: *groups
      IamInstanceProfile: {Name: vistaray-worker}
      MetadataOptions: *metadata
      BlockDeviceMappings: *disk

# Nodes get the dependencies. The code itself comes with each job.
file_mounts:
  ~/setup/pyproject.toml: ./pyproject.toml
  ~/setup/constraints.txt: ./constraints.txt
  ~/setup/mlflow_server.py: ./cluster/mlflow_server.py

setup_commands:
  - >-
    pip install --quiet --no-deps torch torchvision torchcodec -c ~/setup/constraints.txt
    --index-url "${CPU_TORCH_INDEX:?fill it in, in cluster.yaml}"
  - *install
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --object-manager-port=8076 --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1
  # If MLflow does not start, `ray up` fails and shows the end of its log.
  - python ~/setup/mlflow_server.py s3://$VISTARAY_BUCKET/mlflow ~/mlflow --background ~/mlflow.log
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
