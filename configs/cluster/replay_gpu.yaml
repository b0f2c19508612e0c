# The buffer that kuberay.yaml serves. Its rows are on a GPU, three quarters of which Ray leaves
# for a learner. The first write sets the fields.
name: replay
capacity: 100_000
view: {kind: nstep, n: 3, gamma: 0.99}
limit: {min_size: 1_000}
storage: cuda
placement: {gpus: 0.25}
