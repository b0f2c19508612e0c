#!/usr/bin/env bash
# Usage: worker.sh HOST[:PORT] [RAY_START_OPTION...]
#
# Joins this host to the head at HOST, waiting for it if need be. Needs the head's token in
# RAY_AUTH_TOKEN, in the file RAY_AUTH_TOKEN_PATH or in ~/.ray/auth_token.
# shellcheck source-path=SCRIPTDIR
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
[[ $# -gt 0 && $1 != -* ]] || usage
! uses_token || [[ -n ${RAY_AUTH_TOKEN:-} || -s ${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token} ]] ||
  fail "there is no token here. Set RAY_AUTH_TOKEN to what 'ray get-auth-token' prints on the head."
resolve "$1"

say "waiting up to $timeout s for the head at $RAY_ADDRESS"
# shellcheck disable=SC2016  # the inner shell expands these
until timeout 5 bash -c ': >"/dev/tcp/$0/$1"' "$ip" "$port" 2>/dev/null; do
  ((SECONDS < timeout)) || fail "no head answered at $RAY_ADDRESS within $timeout s."
  sleep 0.5
done

# This host's address on the network that leads to the head.
own=$(python -c 'import socket, sys
print(socket.create_connection(sys.argv[1:]).getsockname()[0])' "$ip" "$port")
# The port opens long before a slow head is ready. Ray asks every 2 s, and by itself only 20 times.
RAY_NUM_REDIS_GET_RETRIES=${RAY_NUM_REDIS_GET_RETRIES:-$((20 + timeout / 2))} \
  ray start --address="$RAY_ADDRESS" --node-ip-address="$own" "${@:2}" ||
  fail "Ray did not start here, or stopped with an error."
