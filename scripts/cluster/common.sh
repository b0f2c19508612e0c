# shellcheck shell=bash
# What the launch scripts share. Each reads these settings from the environment:
#
#   RAYBUFFER_CONFIG    the buffer to serve (default: configs/cluster/replay.yaml)
#   RAYBUFFER_RUN       a shell command to run once it is served (default: the example, if the
#                       config is the default one, and otherwise nothing)
#   RAYBUFFER_NODES     how many nodes to wait for, the head included (default: 1)
#   RAYBUFFER_TIMEOUT   how many seconds a wait may take (default: 300)
#   RAYBUFFER_ALLOW_NO_TOKEN
#                       1 accepts a Ray before 2.52, which has no token. A later Ray still uses one.
set -euo pipefail

scripts=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
# shellcheck disable=SC2034  # read by the scripts that source this one
config=${RAYBUFFER_CONFIG:-$scripts/../../configs/cluster/replay.yaml}
nodes=${RAYBUFFER_NODES:-1}
timeout=${RAYBUFFER_TIMEOUT:-300}

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }
fail() { say "error: $*" && exit 1; }

# Prints the comment that opens the calling script.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
  exit 2
}

# Sets `ip` and `port` from HOST or HOST:PORT.
resolve() {
  local host=${1%%:*}
  port=6379
  [[ $1 != *:* ]] || port=${1#*:}
  [[ $port =~ ^[1-9][0-9]{0,4}$ ]] || fail "the address must be HOST or HOST:PORT, not '$1'."
  ip=$(python -c 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' "$host" 2>/dev/null) ||
    fail "cannot find an address for the host '$host'."
  export RAY_ADDRESS=$ip:$port
}

for program in python ray raybuffer; do
  command -v "$program" >/dev/null ||
    fail "$program is not on PATH. Activate the environment where raybuffer is installed."
done
[[ $nodes =~ ^[1-9][0-9]*$ ]] || fail "RAYBUFFER_NODES must be a whole number above 0, not '$nodes'."
[[ $timeout =~ ^[1-9][0-9]*$ ]] || fail "RAYBUFFER_TIMEOUT must be whole seconds, not '$timeout'."

# An older Ray would ignore RAY_AUTH_MODE, and let anyone in.
ray_version=$(python -c 'from importlib.metadata import version; print(version("ray"))' 2>/dev/null) ||
  fail "$(command -v python) has no Ray. Activate the environment where raybuffer is installed."
IFS=. read -r major minor _ <<<"$ray_version"
danger="Without a token, anyone who can reach a Ray port can run code."
if ((major > 2 || minor >= 52)); then
  [[ ${RAY_AUTH_MODE:-token} == token ]] || fail "RAY_AUTH_MODE is '$RAY_AUTH_MODE'. $danger"
  export RAY_AUTH_MODE=token
elif [[ ${RAYBUFFER_ALLOW_NO_TOKEN:-} == 1 ]]; then
  unset RAY_AUTH_MODE
  say "warning: Ray $ray_version has no token authentication. $danger"
else
  fail "Ray $ray_version has no token authentication, which came in Ray 2.52. $danger" \
    "Upgrade Ray or, on a network where you trust everyone, set RAYBUFFER_ALLOW_NO_TOKEN=1."
fi
uses_token() { [[ -n ${RAY_AUTH_MODE:-} ]]; }

# Ray posts one report even with usage statistics off, unless it has nowhere to post to.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://none
