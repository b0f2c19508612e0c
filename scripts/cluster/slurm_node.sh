# shellcheck shell=bash
# A SLURM job's part of a node that other jobs may share: its processes, and its directory RAY_TMPDIR.
# shellcheck source-path=SCRIPTDIR
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"

node=$(uname -n) # SLURM hands every node the first one's HOSTNAME
leader=
[[ -z ${RAYBUFFER_LOGS:-} ]] || mkdir -p -- "$RAYBUFFER_LOGS" ||
  fail "RAYBUFFER_LOGS must be a directory that can be made, not '$RAYBUFFER_LOGS'."

owns_directory() { [[ -d $RAY_TMPDIR && -O $RAY_TMPDIR && ! -L $RAY_TMPDIR ]]; }

# Makes the directory and starts the command in the background. Sets `leader` to its pid.
start_on_node() {
  # Ray opens its own directory to every user, so that one goes inside a private one.
  mkdir -p -- "${RAY_TMPDIR%/*}/" && (umask 077 && mkdir -p -- "$RAY_TMPDIR") || true
  owns_directory ||
    fail "cannot make $RAY_TMPDIR on $node. Set RAY_TMPDIR to a directory that every node has."
  # A process group tells this job's Ray from the others, all of which `ray stop` would end.
  set -m
  "$@" </dev/null &
  leader=$!
  set +m
}

# Usage: wait_until_gone SECONDS PID... Fails if one is still there.
wait_until_gone() {
  local deadline=$((SECONDS + $1)) pid
  for pid in "${@:2}"; do
    while kill -0 -- "$pid" 2>/dev/null; do
      ((SECONDS < deadline)) || return 1
      sleep 0.1
    done
  done
}

# Ends what start_on_node started, and removes the directory.
clear_node() {
  trap '' TERM USR1 # a cancelled job's worker gets one from SLURM, and one from the batch script
  if [[ -n $leader ]] && kill -- "-$leader" 2>/dev/null; then
    wait_until_gone 5 "-$leader" || kill -KILL -- "-$leader" 2>/dev/null || true
  fi
  owns_directory || return 0
  local logs=$RAY_TMPDIR/ray/session_latest/logs
  if [[ -n ${RAYBUFFER_LOGS:-} && -d $logs ]]; then
    cp -RT -- "$logs" "$RAYBUFFER_LOGS/$SLURM_JOB_ID-$node" || say "Ray's logs were not all kept."
  fi
  rm -rf -- "$RAY_TMPDIR" || say "$RAY_TMPDIR is left behind on $node."
}
