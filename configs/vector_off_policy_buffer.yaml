# A buffer like kinds.VectorOffPolicyBuffer's: a row is one step of each of 4 environments.
name: vector_off_policy_buffer
capacity: 250_000
schema:
  obs: {shape: [4, 60], dtype: float32}
  act: {shape: [4, 2], dtype: float32}
  reward: {shape: [4], dtype: float32}
  cost: {shape: [4], dtype: float32}
  done: {shape: [4], dtype: float32}
  next_obs: {shape: [4, 60], dtype: float32}
