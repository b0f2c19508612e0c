# A buffer like kinds.SequenceBuffer's: windows across episode ends, with each image stored once.
name: sequence_buffer
capacity: 1e5
schema:
  observations: {shape: [3, 64, 64], dtype: uint8}
  actions: {shape: [3], dtype: float32}
  rewards: {shape: [1], dtype: float32}
  nextObservations: {shape: [3, 64, 64], dtype: uint8, next_of: observations}
  dones: {shape: [1], dtype: float32, role: done}
view: {kind: window, length: 64, cross_episodes: true}
