#!/usr/bin/env bash
# Usage, from the repository's root: sbatch scripts/cluster/slurm.sbatch [RAY_START_OPTION...]
#
# Starts Ray on every node of the job, serves RAYBUFFER_CONFIG and runs RAYBUFFER_RUN (see
# common.sh). The job, and the buffer with it, ends when that command does.
# Every node must see the repository and the Python environment at the same paths.

#SBATCH --job-name=raybuffer
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=01:00:00

# SLURM runs a copy of this file, so the other scripts are not beside it.
cd -- "${SLURM_SUBMIT_DIR:?submit this script with sbatch}" || exit
# shellcheck source=scripts/cluster/common.sh
source scripts/cluster/common.sh || { echo "error: submit from the repository's root." >&2 && exit 1; }
[[ -z ${RAYBUFFER_CONFIG:-} || -n ${RAYBUFFER_RUN:-} ]] ||
  fail "set RAYBUFFER_RUN to the command that uses the buffer: without one the job would end at once."

listed=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
mapfile -t hosts <<<"$listed"
# Jobs that share a node must not share a port.
address=${hosts[0]}:$((20000 + SLURM_JOB_ID % 10000))
# Ray would count the whole machine's CPUs and memory, not the job's.
options=("--num-cpus=${SLURM_CPUS_PER_TASK:-1}")
[[ ${SLURM_MEM_PER_NODE:-0} == 0 ]] || options+=(
  "--memory=$((SLURM_MEM_PER_NODE * 2 ** 20 * 7 / 10))"
  "--object-store-memory=$((SLURM_MEM_PER_NODE * 2 ** 20 / 10))"
)

# srun hands the environment, and so the token, to the workers.
RAY_AUTH_TOKEN=$(ray get-auth-token --generate)
export RAY_AUTH_TOKEN RAYBUFFER_NODES=${#hosts[@]}

# `ray symmetric-run` would be shorter, but it exits 0 when Ray fails to start.
declare -A workers
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
for host in "${hosts[@]:1}"; do
  srun --nodes=1 --ntasks=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --nodelist="$host" \
    "$scripts/worker.sh" "$address" --block "${options[@]}" "$@" &
  workers[$!]=$host
done
# A batch script runs on the job's first node. The dashboard would want the same port in every job.
"$scripts/head.sh" "$address" --include-dashboard=false "${options[@]}" "$@" &
head=$!

while kill -0 "$head" 2>/dev/null; do
  for worker in "${!workers[@]}"; do
    kill -0 "$worker" 2>/dev/null || fail "the Ray worker on ${workers[$worker]} stopped."
  done
  sleep 0.5
done
wait "$head"
