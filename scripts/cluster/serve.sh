#!/usr/bin/env bash
# Usage: serve.sh
#
# The last step of every launcher, on a node of a running cluster. Waits for RAYBUFFER_NODES nodes,
# serves RAYBUFFER_CONFIG and runs RAYBUFFER_RUN (see common.sh).
# shellcheck source-path=SCRIPTDIR
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
[[ $# == 0 ]] || usage

# Shards are placed once: served any sooner, they would all land on the head.
[[ $nodes == 1 ]] || python "$scripts/wait_for_nodes.py" "$nodes" "$timeout"
raybuffer serve --timeout "$timeout" -- "$config"

if [[ -n ${RAYBUFFER_RUN:-} ]]; then
  exec bash -c "$RAYBUFFER_RUN"
elif [[ -z ${RAYBUFFER_CONFIG:-} ]]; then
  exec python "$scripts/../examples/named_buffer.py" replay
fi
