# PCMLP on classic control: one set of defaults, and nothing given but the env.
seeds: 10
eval_every: 500
stop_when_solved: true

envs:
  MountainCarContinuous-v0: {threshold: 90, steps: 3000}
  MountainCarContinuous-200:
    id: MountainCarContinuous-v0
    env_kwargs: {max_episode_steps: 200}
    threshold: 90
    steps: 3000
  Pendulum-v1: {threshold: -200, steps: 2000}
  MountainCar-v0: {threshold: -120, steps: 8000}
  Acrobot-v1: {threshold: -100, steps: 3000}
  CartPole-v1: {threshold: 475, steps: 3000}

algos:
  pcmlp:
  pcmlp-no-bonus:
    algo: pcmlp
    hyperparams: {bonus_coef: 0}
    envs: [MountainCarContinuous-v0, MountainCarContinuous-200]
