# The paper's Tables 4 and 5, with the true reward and a single policy.
steps: 30000
seeds: 3
stop_when_solved: true

envs:
  MountainCarContinuous-200: {id: MountainCarContinuous-v0, threshold: 90}
  Acrobot-v1: {threshold: -100, seeds: 1, steps: 10000, stop_when_solved: false}

algos:
  table4: {algo: pcmlp, preset: table4, eval_every: 2000}
  table5:
    algo: pcmlp
    preset: table5
    envs:
      MountainCarContinuous-200: {eval_every: 1000}
      Acrobot-v1: {eval_every: 5000}
