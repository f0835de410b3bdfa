# MuJoCo on PCMLP's defaults, and with RL Zoo's settings for PPO and SAC. Reward and termination are learned.
steps: 50000
seeds: 3
eval_every: 5000
tuned: true

envs:
  InvertedPendulum-v5: {threshold: 1000, steps: 5000, seeds: 5, eval_every: 500, stop_when_solved: true}
  HalfCheetah-v5: {threshold: 4000, eval_episodes: 5}
  Hopper-v5: {threshold: 2000}

algos:
  pcmlp:
    envs:
      InvertedPendulum-v5:
      HalfCheetah-v5: {steps: 25000, seeds: 2}
      Hopper-v5: {steps: 25000, seeds: 2}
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
