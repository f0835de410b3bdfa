# Model-free peers for README rows that no other suite covers, at PCMLP's steps and evaluations.
# They start from RL Zoo's settings where it has any. A warm-up or a rollout that is too long for the budget is shortened.
seeds: 3
eval_every: 500
fit_budget: true

envs:
  FrozenLake-v1: {steps: 3000, seeds: 5, eval_episodes: 100}
  pcmlp/Tutor-v0: {steps: 3000, seeds: 5}
  LunarLander-v3: {steps: 15000, eval_every: 1250}
  Pendulum-v1: {steps: 1500, seeds: 5}
  pcmlp/SparseSwingUp-v0: {steps: 4500, seeds: 5}
  pcmlp/Kiln-v0: {steps: 3000, seeds: 5}
  pcmlp/House-v0: {steps: 2000, seeds: 5, eval_episodes: 30}
  pcmlp/FourTanks-v0: {env_kwargs: {max_episode_steps: 240}, steps: 3000, seeds: 5, eval_episodes: 5}
  dmc/reacher-hard-v0: {steps: 12500, eval_every: 2500}
  dmc/cartpole-swingup_sparse-v0: {steps: 25000, eval_every: 2500, eval_episodes: 5}
  parking-v0: {id: "highway_env:parking-v0", steps: 10000, eval_every: 2500, eval_episodes: 20}

algos:
  ppo:
    envs:
      - FrozenLake-v1
      - pcmlp/Tutor-v0
      - LunarLander-v3
      - pcmlp/House-v0
      - pcmlp/FourTanks-v0
      - dmc/reacher-hard-v0
      - dmc/cartpole-swingup_sparse-v0
  dqn:
    envs: [FrozenLake-v1, pcmlp/Tutor-v0, LunarLander-v3]
  # These two have networks that a CPU can afford.
  crossq:
    hyperparams: {policy_kwargs: "dict(net_arch=dict(pi=[256, 256], qf=[256, 256]))"}
    envs:
      - Pendulum-v1
      - pcmlp/SparseSwingUp-v0
      - pcmlp/Kiln-v0
      - pcmlp/House-v0
      - pcmlp/FourTanks-v0
      - dmc/reacher-hard-v0
      - dmc/cartpole-swingup_sparse-v0
  tqc-her:
    algo: tqc
    hyperparams: {policy_kwargs: "dict(net_arch=[256, 256], n_critics=2)"}
    envs: [parking-v0]
