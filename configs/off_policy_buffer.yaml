# A buffer like kinds.OffPolicyBuffer's: steps with a cost signal, for constrained RL.
name: off_policy_buffer
capacity: 1_000_000
schema:
  obs: {shape: [60], dtype: float32}
  act: {shape: [2], dtype: float32}
  reward: {shape: [], dtype: float32}
  cost: {shape: [], dtype: float32}
  done: {shape: [], dtype: float32}
  next_obs: {shape: [60], dtype: float32}
