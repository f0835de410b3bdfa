# Classic control. PCMLP has one set of defaults and is given nothing but the env; the baselines have RL Zoo's settings.
seeds: 5
eval_every: 500
stop_when_solved: true

envs:
  MountainCarContinuous-v0: {threshold: 90, steps: 3000}
  Pendulum-v1: {threshold: -200, steps: 2000}
  MountainCar-v0: {threshold: -120, steps: 8000}
  Acrobot-v1: {threshold: -100, steps: 3000}
  CartPole-v1: {threshold: 475, steps: 3000}

algos:
  pcmlp:
  pcmlp-no-bonus:
    algo: pcmlp
    hyperparams: {bonus_coef: 0}
    seeds: 2
  # A coarser grid saves evaluations where a policy changes only every 2,048 or 4,096 steps, or learns late.
  ppo: &ppo
    steps: 50000
    envs:
      MountainCarContinuous-v0: {steps: 20000}
      Pendulum-v1: &coarse {eval_every: 2048}
      MountainCar-v0: *coarse
      Acrobot-v1: *coarse
      CartPole-v1:
  ppo-bonus:
    <<: *ppo
    algo: ppo
    hyperparams: {vec_env_wrapper: sb3_pcmlp.VecCoverBonus}
  trpo:
    steps: 50000
    envs:
      MountainCarContinuous-v0: *coarse
      Pendulum-v1: *coarse
      MountainCar-v0: *coarse
      Acrobot-v1: *coarse
      CartPole-v1: {eval_every: 1024}
  sac:
    steps: 30000
    envs: [MountainCarContinuous-v0, Pendulum-v1]
  dqn:
    steps: 50000
    eval_every: 1000
    envs: [MountainCar-v0, Acrobot-v1, CartPole-v1]
  mbpo: &model_based {seeds: 3, steps: 5000, envs: [Pendulum-v1]}
  pets: *model_based
  pets-true-dynamics:
    <<: *model_based
    algo: pets
    hyperparams: {dynamics_fn: "sb3_pcmlp.tasks.true_functions:pendulum_dynamics"}
