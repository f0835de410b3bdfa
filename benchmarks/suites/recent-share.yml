# The packaged HalfCheetah entry without its favour for recent steps. Compare it with the same seed in mujoco.yml.
steps: 50000
seeds: 1
eval_every: 5000
eval_episodes: 5
tuned: true

envs:
  HalfCheetah-v5: {threshold: 4000}

algos:
  pcmlp-no-recent:
    algo: pcmlp
    hyperparams: {steps_per_iteration: 1000, gradient_steps: 500, learning_rate: 0.003, bonus_coef: 0.1, recent_share: 0,
          dynamics_kwargs: {net_arch: [200, 200], loss_steps: 1, n_members: 2}, planner_kwargs: {n_updates: 32,
            horizon: 48, max_drift: 100, ent_coef: 0, target_kl: 0.07, gae_lambda: 0.9, single_policy: true}}
