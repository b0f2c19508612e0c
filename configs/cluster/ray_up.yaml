# ray up configs/cluster/ray_up.yaml        (from the repository's root)
#
# Installs raybuffer over SSH on hosts that you already have, starts Ray on them, serves
# replay.yaml and runs the example against it. Fill in the addresses, the user and the key. Each
# host needs rsync and Python 3.10 or later, in the same version. For a cloud, swap `provider` and
# add node types.
#
# For rows that outlive a worker's host, put these beside RAYBUFFER_NODES below:
#   RAYBUFFER_CONFIG=~/raybuffer/configs/cluster/replay_replicated.yaml
#   RAYBUFFER_RUN="python ~/raybuffer/scripts/examples/named_buffer.py replay"
cluster_name: raybuffer
# `ray up` copies this machine's token to every node. Before Ray 2.61 it cannot, and refuses this line.
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ubuntu
  # Copied to the head, which logs in to the workers with it. So make one for this cluster alone,
  # without a passphrase, and authorize it on every host.
  ssh_private_key: ~/.ssh/raybuffer
min_workers: 2
max_workers: 2

file_mounts:
  ~/raybuffer: .
rsync_exclude: ["**/.git", "**/.venv"]
rsync_filter: [.gitignore]

setup_commands:
  - python3 -m venv ~/raybuffer-env
  # raybuffer alone would accept a Ray that ignores the token.
  - ~/raybuffer-env/bin/pip install "$HOME/raybuffer[examples,metrics]" "ray>=2.61"
  # Ray runs every command, `ray exec` and `ray down` included, in an interactive shell.
  - grep -q raybuffer-env ~/.bashrc || echo 'source ~/raybuffer-env/bin/activate' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  # With the local provider, autoscaler v2 counts the head as one of `min_workers`, and then takes
  # it for terminated. v1 does neither. Without the URL, Ray posts one report with statistics off.
  - >-
    RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_REPORT_URL=disabled://none
    ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
  # The head now starts the workers, and each installs torch first.
  # `ray up` turns v2 on for each command here, and a driver would then choke on v1's log.
  - >-
    RAY_enable_autoscaler_v2=0
    RAYBUFFER_NODES=3 RAYBUFFER_TIMEOUT=1800 bash ~/raybuffer/scripts/cluster/serve.sh

worker_start_ray_commands:
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379"
