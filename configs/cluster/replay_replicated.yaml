# replay.yaml with each shard's rows on two nodes, so that they outlive either. It needs two nodes,
# and a third to make a new copy on after a loss. Name it in a launcher's RAYBUFFER_CONFIG.
name: replay
capacity: 100_000
schema:
  obs: {shape: [4], dtype: float32}
  action: {shape: [], dtype: int64}
  reward: {shape: [], dtype: float32}
  next_obs: {shape: [4], dtype: float32}
  terminated: {shape: [], dtype: bool}
  truncated: {shape: [], dtype: bool}
view: {kind: nstep, n: 3, gamma: 0.99}
limit: {min_size: 1_000}
placement: {shards: 2, replicas: 2}
