# The CPU time that PCMLP on its defaults, and SAC with RL Zoo's settings, need to solve the same task.
steps: 30000
seeds: 3
eval_every: 500
stop_when_solved: true

envs:
  MountainCarContinuous-v0: {threshold: 90}

algos: [pcmlp, sac]
