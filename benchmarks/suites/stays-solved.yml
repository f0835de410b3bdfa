# Is the task still solved at the end of the default learn(), which takes 10,000 steps?
steps: 10000
seeds: 3
eval_every: 500

envs:
  MountainCarContinuous-v0: {threshold: 90}

algos: [pcmlp]
