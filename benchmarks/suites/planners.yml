# The paper's Figure 5: TRPO on random-network features against MPPI on Fourier features, at equal real steps.
steps: 10000
seeds: 3
eval_every: 1000
eval_episodes: 5

envs:
  MountainCarContinuous-200: {id: MountainCarContinuous-v0, threshold: 90}

# The presets are written out as version 0.3.0 had them, which these runs are of. `preset: table4` takes today's.
algos:
  table4-trpo:
    algo: pcmlp
    hyperparams:
      policy: MlpPolicy
      steps_per_iteration: 2000
      buffer_size: 30000
      learning_rate: 0.001
      gradient_steps: 100
      recent_share: 0
      history: 0
      dynamics: ensemble
      dynamics_kwargs:
        net_arch: [500, 500]
        n_members: 1
        loss_steps: 2
      feature_map: random_net
      cover_reg: 0.01
      normalize_bonus: false
      bonus_coef: 0.2
      policy_kwargs:
        net_arch: [32, 32]
      planner_kwargs: {n_updates: 40, learning_rate: 0.0003, single_policy: true, n_critic_updates: 8, batch_size: 128,
        n_envs: 64, n_steps: 64, horizon: 100}
      reward_fn: sb3_pcmlp.tasks.true_functions:mountain_car_continuous_reward
      termination_fn: sb3_pcmlp.tasks.true_functions:mountain_car_continuous_termination
      env_kwargs: {max_episode_steps: 200}
  table5-mppi:
    algo: pcmlp
    hyperparams:
      policy: MlpPolicy
      steps_per_iteration: 1000
      buffer_size: 10000
      learning_rate: 0.005
      gradient_steps: 300
      recent_share: 0
      history: 0
      dynamics: ensemble
      dynamics_kwargs:
        net_arch: [64]
        n_members: 1
      feature_map: rff
      feature_map_kwargs: {n_features: 20, bandwidth: 4.0}
      cover_reg: 0.01
      normalize_bonus: false
      bonus_coef: 2.0
      gamma: 1.0
      planner: mppi
      planner_kwargs: {n_samples: 200, horizon: 30, temperature: 0.2, noise_std: 0.5477226, control_cost: 1.0, normalize_scores: false,
        noise_correlation: 0.0, terminal_value: false, single_policy: true}
      reward_fn: sb3_pcmlp.tasks.true_functions:mountain_car_continuous_reward
      termination_fn: sb3_pcmlp.tasks.true_functions:mountain_car_continuous_termination
      env_kwargs: {max_episode_steps: 200}
