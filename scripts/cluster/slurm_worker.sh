#!/usr/bin/env bash
# Usage: slurm_worker.sh HOST:PORT [RAY_START_OPTION...]
#
# What slurm.sbatch runs on each node but the first: worker.sh, until the job ends.
# shellcheck source-path=SCRIPTDIR
source "$(dirname -- "${BASH_SOURCE[0]}")/slurm_node.sh"
# It removes RAY_TMPDIR, which must therefore be the one that slurm.sbatch chose.
[[ $# -gt 0 && ${RAY_TMPDIR:-} == */ray-"${SLURM_JOB_ID:-}".?????? ]] || usage

trap clear_node EXIT
trap 'exit 0' USR1 # how slurm.sbatch says that the job is over
start_on_node "$scripts/worker.sh" "$1" --block "${@:2}"
wait "$leader"
