# ray up configs/cluster/ray_up.yaml        (from the repository's root)
#
# Installs raybuffer over SSH on hosts that you already have, starts Ray on them, serves
# replay.yaml and runs the example against it. Fill in the addresses and the user. Each host needs
# Python 3.11 or later, in the same version. For a cloud, swap `provider` and add node types.
cluster_name: raybuffer
auth_mode: token # `ray up` copies this machine's token to every node

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ubuntu
min_workers: 2
max_workers: 2

file_mounts:
  ~/raybuffer: .
rsync_exclude: ["**/.git", "**/.venv"]
rsync_filter: [.gitignore]

setup_commands:
  - python3 -m venv ~/raybuffer-env
  - ~/raybuffer-env/bin/pip install --quiet "$HOME/raybuffer[examples,metrics]"
  # Ray runs every command, `ray exec` and `ray down` included, in an interactive shell.
  - grep -q raybuffer-env ~/.bashrc || echo 'source ~/raybuffer-env/bin/activate' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
  # The head now starts the workers, and each installs torch first.
  - RAYBUFFER_NODES=3 RAYBUFFER_TIMEOUT=1800 bash ~/raybuffer/scripts/cluster/serve.sh

worker_start_ray_commands:
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379"
