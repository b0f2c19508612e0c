# Rainbow on Atari, a million steps. `frames` and `next_of` store each 84 x 84 frame once, where
# obs and next_obs as written hold it eight times.
name: atari
capacity: 1_000_000
schema:
  obs: {shape: [4, 84, 84], dtype: uint8, frames: 4}
  action: {shape: [], dtype: int64}
  reward: {shape: [], dtype: float32}
  next_obs: {shape: [4, 84, 84], dtype: uint8, next_of: obs}
  terminated: {shape: [], dtype: bool}
  truncated: {shape: [], dtype: bool}
view: {kind: nstep, n: 3, gamma: 0.99}
sampler: {kind: prioritized, alpha: 0.5, beta: 0.4}
limit: {min_size: 20_000}
