# MuJoCo with the packaged settings, and RL Zoo's for PPO and SAC. Reward and termination are learned.
steps: 50000
seeds: 3
eval_every: 5000
tuned: true

envs:
  InvertedPendulum-v5: {threshold: 1000, steps: 5000, seeds: 5, eval_every: 500, stop_when_solved: true}
  Reacher-v5: {threshold: -5, steps: 15000, eval_every: 1000, eval_episodes: 30, stop_when_solved: true}
  HalfCheetah-v5: {threshold: 4000, eval_episodes: 5}
  Hopper-v5: {threshold: 2000}
  Walker2d-v5: {seeds: 1}
  Ant-v5: {seeds: 1, eval_episodes: 5}

algos:
  pcmlp:
  ppo:
    envs: [HalfCheetah-v5, Hopper-v5]
  sac:
    # RL Zoo's 10,000 random steps suit longer runs.
    hyperparams: {learning_starts: 1000}
    envs: [HalfCheetah-v5, Hopper-v5]
  mbpo:
    envs:
      InvertedPendulum-v5: {steps: 10000, seeds: 3}
      HalfCheetah-v5: {steps: 15000, seeds: 1}
