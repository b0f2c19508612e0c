# Dreamer: windows of 65 steps that run across episode ends, where `is_first` resets the model.
# A window starts from the `latent` in its first step, and the learner writes back the other 64.
# 8 windows for each step written is a train ratio of 512 replayed steps.
name: dreamer
capacity: 500_000
schema:
  image: {shape: [64, 64, 3], dtype: uint8}
  action: {shape: [6], dtype: float32}
  reward: {shape: [], dtype: float32}
  is_first: {shape: [], dtype: bool}
  is_last: {shape: [], dtype: bool, role: done}
  is_terminal: {shape: [], dtype: bool, role: terminated}
  latent: {shape: [1024], dtype: float16, mutable: true}
view: {kind: window, length: 65, cross_episodes: true}
limit: {min_size: 1_024, samples_per_insert: 8}
