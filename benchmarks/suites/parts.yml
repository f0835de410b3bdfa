# The other planner and the other dynamics model, each on the defaults otherwise.
seeds: 5
eval_every: 500
stop_when_solved: true

envs:
  MountainCarContinuous-v0: {threshold: 90, steps: 10000, eval_every: 1000}
  Pendulum-v1: {threshold: -200, steps: 3000}

algos:
  pcmlp-mppi:
    algo: pcmlp
    hyperparams: {planner: mppi}
  pcmlp-knr:
    algo: pcmlp
    hyperparams: {dynamics: knr}
    envs: [Pendulum-v1]
