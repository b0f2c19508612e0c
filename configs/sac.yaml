# SAC, sized for HalfCheetah. Collectors and learner are held to one batch of 256 for each step.
name: sac
capacity: 1e6
schema:
  obs: {shape: [17], dtype: float32}
  action: {shape: [6], dtype: float32}
  reward: {shape: [], dtype: float32}
  next_obs: {shape: [17], dtype: float32}
  terminated: {shape: [], dtype: bool}
  truncated: {shape: [], dtype: bool}
limit: {min_size: 10_000, samples_per_insert: 256}
