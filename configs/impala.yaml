# IMPALA: a queue of 20-step unrolls, each read once. Collectors wait while it is full, which
# bounds how stale their policy can be.
name: impala
capacity: 10_240
schema:
  obs: {shape: [72, 96, 3], dtype: uint8}
  action: {shape: [], dtype: int64}
  logits: {shape: [9], dtype: float32}
  reward: {shape: [], dtype: float32}
  done: {shape: [], dtype: bool}
view: {kind: window, length: 20, cross_episodes: true}
sampler: queue
