# The paper's Tables 4 and 5, with the true reward and a single policy, on the paper's budget.
steps: 30000
seeds: 3
stop_when_solved: true

envs:
  MountainCarContinuous-200: {id: MountainCarContinuous-v0, threshold: 90}
  Acrobot-v1: {threshold: -100, seeds: 1}

algos:
  table4: {algo: pcmlp, preset: table4, eval_every: 2000}
  table5: {algo: pcmlp, preset: table5, eval_every: 1000}
