# A buffer like kinds.EpisodeBuffer's: a row is a whole episode, and no batch holds one twice.
# `null` marks a size that varies from episode to episode.
name: episode_buffer
capacity: 1_000
max_bytes: 1GiB
schema:
  obss: {shape: [null, 16], dtype: float32, pad: edge}
  rews: {shape: [null], dtype: float32, pad: edge}
  dfa_trans: {shape: [null, null, null], dtype: float32}
  dfa_rews: {shape: [null, null], dtype: float32}
sampler: {kind: uniform, replace: false}
