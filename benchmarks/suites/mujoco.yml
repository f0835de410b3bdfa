# Baselines for the scoreboard's locomotion tasks, with RL Zoo's settings. InvertedPendulum sets PCMLP beside MBPO.
steps: 50000
seeds: 3
eval_every: 5000
tuned: true

envs:
  InvertedPendulum-v5: {threshold: 1000, steps: 5000, seeds: 5, eval_every: 500, stop_when_solved: true}
  HalfCheetah-v5: {threshold: 4000, eval_episodes: 5}
  Hopper-v5: {threshold: 2000}
  Walker2d-v5:

algos:
  pcmlp:
    envs: [InvertedPendulum-v5]
  ppo:
    envs: [HalfCheetah-v5, Hopper-v5]
  sac:
    # RL Zoo's 10,000 random steps suit longer runs.
    hyperparams: {learning_starts: 1000}
    envs: [HalfCheetah-v5, Hopper-v5]
  crossq:
    # SAC's warm-up, and critics that a CPU can afford: RL Zoo's are 2,048 wide.
    hyperparams: {learning_starts: 1000, policy_kwargs: "dict(net_arch=dict(pi=[256, 256], qf=[256, 256]))"}
    # The scoreboard's budgets and evaluations.
    envs:
      HalfCheetah-v5: {steps: 10000, eval_every: 1000, eval_episodes: 3}
      Hopper-v5: &walking {steps: 25000, eval_every: 2500, eval_episodes: 5}
      Walker2d-v5: *walking
  mbpo:
    envs:
      InvertedPendulum-v5: {steps: 10000, seeds: 3}
      HalfCheetah-v5: {steps: 25000, seeds: 1}
