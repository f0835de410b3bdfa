# Model-free peers for README rows that no other suite covers, at PCMLP's steps and evaluations.
# They start from RL Zoo's settings where it has any. A warm-up or a rollout that is too long for the budget is shortened.
seeds: 3
eval_every: 500
fit_budget: true

envs:
  FrozenLake-v1: {steps: 3000, seeds: 5, eval_episodes: 100}
  pcmlp/Tutor-v0: {steps: 3000, seeds: 5}
  LunarLander-v3: {steps: 15000, eval_every: 1250}

algos: [ppo, dqn]
