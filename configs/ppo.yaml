# PPO, sized for HalfCheetah: a queue of 64-step unrolls, each read once. After `set_version`, it
# drops every unroll that has a step of an older policy.
name: ppo
capacity: 32_768
schema:
  obs: {shape: [17], dtype: float32}
  action: {shape: [6], dtype: float32}
  log_prob: {shape: [], dtype: float32}
  reward: {shape: [], dtype: float32}
  next_obs: {shape: [17], dtype: float32}
  terminated: {shape: [], dtype: bool}
  truncated: {shape: [], dtype: bool}
  version: {shape: [], dtype: int64, role: version}
view: {kind: window, length: 64, cross_episodes: true}
sampler: queue
limit: {max_lag: 0}
