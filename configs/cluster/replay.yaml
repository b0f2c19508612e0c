# The buffer that the launchers serve unless told otherwise: CartPole steps, in two shards.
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
placement: {shards: 2, strategy: SPREAD}
