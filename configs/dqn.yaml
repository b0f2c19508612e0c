# DQN with three-step returns and prioritized replay, sized for CartPole.
name: dqn
capacity: 100_000
schema:
  obs: {shape: [4], dtype: float32}
  action: {shape: [], dtype: int64}
  reward: {shape: [], dtype: float32}
  next_obs: {shape: [4], dtype: float32}
  terminated: {shape: [], dtype: bool}
  truncated: {shape: [], dtype: bool}
view: {kind: nstep, n: 3, gamma: 0.99}
sampler: {kind: prioritized, alpha: 0.6, beta: 0.4}
limit: {min_size: 1_000}
