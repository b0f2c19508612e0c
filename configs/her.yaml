# Hindsight replay, sized for FetchPush. In 4 samples of 5, the goal is one that the episode went on
# to achieve. These are the fields and the view that `sb3.HerReplayBuffer` needs.
name: her
capacity: 1e6
schema:
  obs: &obs
    observation: {shape: [25], dtype: float32}
    achieved_goal: {shape: [3], dtype: float32}
    desired_goal: {shape: [3], dtype: float32}
  action: {shape: [4], dtype: float32}
  reward: {shape: [], dtype: float32}
  next_obs: *obs
  terminated: {shape: [], dtype: bool}
  truncated: {shape: [], dtype: bool}
view:
  kind: hindsight
  achieved: next_obs/achieved_goal
  goals: [obs/desired_goal, next_obs/desired_goal]
  share: 0.8
  strategy: future
