#!/usr/bin/env bash
# Usage: head.sh HOST[:PORT] [RAY_START_OPTION...]
#
# Starts a Ray head on this host, which the workers reach as HOST. Waits for RAYBUFFER_NODES nodes,
# serves RAYBUFFER_CONFIG and runs RAYBUFFER_RUN (see common.sh). The buffer stays up afterwards.
# shellcheck source-path=SCRIPTDIR
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
[[ $# -gt 0 && $1 != -* ]] || usage
resolve "$1"
[[ $nodes == 1 || $ip != 127.* ]] || fail "$1 is $ip, which other hosts cannot reach."

# A mistake in the config should not leave a Ray behind.
raybuffer plan -- "$config" || fail "nothing was started."

token_hint=
if uses_token; then
  ray get-auth-token --generate >/dev/null
  token_hint="RAY_AUTH_TOKEN=<what 'ray get-auth-token' prints here> "
fi
ray start --head --node-ip-address="$ip" --port="$port" "${@:2}" || fail "the Ray head did not start."
# A SLURM job's Ray ends with it, and 'ray stop' would end that of the user's other jobs too.
[[ -z ${SLURM_JOB_ID:-} ]] || exec "$scripts/serve.sh"
say "a worker joins with: ${token_hint}worker.sh $RAY_ADDRESS"

"$scripts/serve.sh" || {
  status=$?
  say "error: failed with status $status. Ray is still running here; 'ray stop' ends it."
  exit "$status"
}
