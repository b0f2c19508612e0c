# R2D2: prioritized windows of 40 burn-in and 80 learning steps, each step with its LSTM state.
# A window that an episode's end cuts short is padded, and `batch.mask` marks its real steps.
name: r2d2
capacity: 400_000
schema:
  obs: {shape: [84, 84], dtype: uint8}
  action: {shape: [], dtype: int64}
  reward: {shape: [], dtype: float32}
  terminated: {shape: [], dtype: bool}
  truncated: {shape: [], dtype: bool}
  state:
    hidden: {shape: [512], dtype: float16}
    cell: {shape: [512], dtype: float16}
view: {kind: window, length: 120, pad: true}
sampler: {kind: prioritized, alpha: 0.9, beta: 0.6}
limit: {min_size: 10_000}
placement: {shards: 2}
