# GRPO for a language model: a queue of groups, each the 8 rollouts of one prompt. Scorers read the
# tokens and write the reward, and then trainers get the group, unless its policy is too old.
name: grpo
capacity: 8_192
max_bytes: 1GiB  # rollouts vary in size, so writers also wait for this
schema:
  prompt: {shape: [], dtype: int64}  # a number for each group
  tokens: {shape: [null], dtype: int32}
  log_probs: {shape: [null], dtype: float32}
  version: {shape: [], dtype: int64, role: version}
  reward: {shape: [], dtype: float32, mutable: true}
view: {kind: group, size: 8, by: prompt}
sampler:
  kind: queue
  consumers: {score: [tokens], train: null}
limit: {max_lag: 1}
