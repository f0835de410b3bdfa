# MuJoCo with the settings that 0.1.0 packaged, and RL Zoo's for PPO and SAC. Reward and termination are learned.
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
    envs:
      InvertedPendulum-v5:
      Reacher-v5:
        hyperparams: {gamma: 0.95, bonus_coef: 1}
      HalfCheetah-v5:
        hyperparams: {steps_per_iteration: 1000, gradient_steps: 500, learning_rate: 0.003, bonus_coef: 0.1, recent_share: 0.3,
          dynamics_kwargs: {net_arch: [200, 200], loss_steps: 1, n_members: 2}, planner_kwargs: {n_updates: 32,
            horizon: 48, max_drift: 100, ent_coef: 0, target_kl: 0.07, gae_lambda: 0.9, single_policy: true}}
      Hopper-v5: &hopper
        hyperparams: {steps_per_iteration: 1000, gradient_steps: 1000, learning_rate: 0.003, bonus_coef: 0.5, recent_share: 0.5,
          dynamics_kwargs: {net_arch: [160, 160], loss_steps: 1}, planner_kwargs: {n_updates: 40, horizon: 64,
            max_drift: 100, single_policy: true}}
      Walker2d-v5: *hopper
      Ant-v5: *hopper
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
