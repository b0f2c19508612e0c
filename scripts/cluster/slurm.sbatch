#!/usr/bin/env bash
# Usage, from the repository's root: sbatch scripts/cluster/slurm.sbatch [RAY_START_OPTION...]
#
# Starts Ray on every node of the job, serves RAYBUFFER_CONFIG and runs RAYBUFFER_RUN (see
# common.sh). The job, and the buffer with it, ends when that command does.
# Ray's files are removed then: set RAYBUFFER_LOGS to a directory in which to keep its logs.
# Every node must see the repository and the Python environment at the same paths.
# With replicas, as in configs/cluster/replay_replicated.yaml, the job goes on after losing a worker.
# Submit it with `sbatch --no-kill`, or SLURM itself ends it when a node fails.

#SBATCH --job-name=raybuffer
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=01:00:00

# SLURM runs a copy of this file, so the other scripts are not beside it.
cd -- "${SLURM_SUBMIT_DIR:?submit this script with sbatch}" || exit
# shellcheck source=scripts/cluster/slurm_node.sh
source scripts/cluster/slurm_node.sh || { echo "error: submit from the repository's root." >&2 && exit 1; }
[[ -z ${RAYBUFFER_CONFIG:-} || -n ${RAYBUFFER_RUN:-} ]] ||
  fail "set RAYBUFFER_RUN to the command that uses the buffer: without one the job would end at once."

listed=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
mapfile -t hosts <<<"$listed"
replicas=1
if [[ -n ${RAYBUFFER_CONFIG:-} ]]; then
  plan=$(raybuffer plan --json -- "$config") || fail "nothing was started."
  read -r replicas needed < <(python -c 'import json, sys
plan = json.loads(sys.argv[1])
print(plan["replicas"], plan["nodes"])' "$plan")
  ((needed <= ${#hosts[@]})) ||
    fail "$config needs $needed nodes, but the job has ${#hosts[@]}. Use sbatch --nodes=$needed."
fi

# Ray would count the whole machine's CPUs and memory, not the job's.
options=("--num-cpus=${SLURM_CPUS_PER_TASK:-1}")
[[ ${SLURM_MEM_PER_NODE:-0} == 0 ]] || options+=(
  "--memory=$((SLURM_MEM_PER_NODE * 2 ** 20 * 7 / 10))"
  "--object-store-memory=$((SLURM_MEM_PER_NODE * 2 ** 20 / 10))"
)

# Jobs that share a node must not share a port, so none of Ray's fixed ones is used. 0 is any free one.
options+=(--dashboard-agent-listen-port=0)
[[ $* == *worker-port* ]] || options+=(--min-worker-port=0 --max-worker-port=0)
exec {reservation}< <(exec python "$scripts/reserve_ports.py" 4)
read -ra ports <&"$reservation" || fail "nothing was started."
export AUTOSCALER_METRIC_PORT=${ports[0]} DASHBOARD_METRIC_PORT=${ports[1]}
address=${hosts[0]}:${ports[2]}
head_options=(--include-dashboard=false)
# Ray starts its Client server whenever it has gRPC, and refuses the option when it has not.
! python -c 'import grpc' 2>/dev/null || head_options+=("--ray-client-server-port=${ports[3]}")

# Nor a directory. It has one path on every node, since an older Ray's workers use the head's.
parent=$(realpath -m -- "${RAY_TMPDIR:-${TMPDIR:-/tmp}}")
name=ray-$SLURM_JOB_ID.$(python -c 'import secrets; print(secrets.token_hex(3))')
# A socket's path has at most 107 bytes, and Ray adds up to 70.
if (($(printf %s "$parent/$name" | wc -c) > 37)); then
  say "'$parent' is too long a path for Ray's sockets, so its files go in /tmp."
  parent=/tmp
fi

# srun hands the environment, and so the directory and the token, to the workers.
export RAY_TMPDIR=$parent/$name RAYBUFFER_NODES=${#hosts[@]}
if uses_token; then
  RAY_AUTH_TOKEN=$(ray get-auth-token --generate)
  export RAY_AUTH_TOKEN
fi
say "this job's Ray is at RAY_ADDRESS=$address, with its files in $RAY_TMPDIR"
# Replicas cover the loss of a worker, but only once the buffer is served.
# shellcheck disable=SC2016  # the shell that runs the command expands it
((replicas == 1)) || export RAYBUFFER_RUN=': >"$RAY_TMPDIR/replicated"; '$RAYBUFFER_RUN

declare -A workers=()
end_job() {
  # srun passes USR1 on. It would turn TERM into KILL, and the workers could not clear up.
  kill -USR1 "${!workers[@]}" 2>/dev/null || true
  clear_node
  wait_until_gone 20 "${!workers[@]}" || {
    say "a worker has not ended within 20 s, and may leave $RAY_TMPDIR behind."
    kill "${!workers[@]}" 2>/dev/null || true
  }
}
trap end_job EXIT

# `ray symmetric-run` would be shorter, but it exits 0 when Ray fails to start.
# A batch script runs on the job's first node.
start_on_node "$scripts/head.sh" "$address" "${head_options[@]}" "${options[@]}" "$@"
for host in "${hosts[@]:1}"; do
  srun --nodes=1 --ntasks=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --nodelist="$host" \
    "$scripts/slurm_worker.sh" "$address" "${options[@]}" "$@" &
  workers[$!]=$host
done

while kill -0 "$leader" 2>/dev/null; do
  for worker in "${!workers[@]}"; do
    ! kill -0 "$worker" 2>/dev/null || continue
    [[ -e $RAY_TMPDIR/replicated ]] || fail "the Ray worker on ${workers[$worker]} stopped."
    say "the Ray worker on ${workers[$worker]} stopped. The job goes on, since its buffer has replicas."
    unset "workers[$worker]"
  done
  sleep 0.5
done
wait "$leader"
