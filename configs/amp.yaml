# AMP and ASE: the policy's past motion, replayed to the discriminator.
# A row is 10 poses of 105 numbers. To keep the rows on a GPU, add:
#   storage: cuda
#   placement: {gpus: 0.25}
name: amp
capacity: 200_000
schema:
  amp_obs: {shape: [1050], dtype: float32}
