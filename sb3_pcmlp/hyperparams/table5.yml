# The paper's Table 5: MountainCar and Acrobot, planned with MPPI. What the table leaves open keeps our default.

default: &table
  policy: MlpPolicy
  n_timesteps: 30000  # 30 iterations
  steps_per_iteration: 1000
  buffer_size: 10000
  learning_rate: 0.005
  gradient_steps: 300
  recent_share: 0
  history: 0
  dynamics: ensemble
  dynamics_kwargs: {net_arch: [64], n_members: 1}
  feature_map: rff
  # The table gives no bandwidth. With a wide one, the bonus keeps growing with the distance from the data. With a
  # narrow one it flattens as the cover fills, and a 30-step plan then has nothing to lead it to the goal.
  feature_map_kwargs: {n_features: 20, bandwidth: 4.0}
  cover_reg: 0.01
  normalize_bonus: false
  # The table's 1 does not carry over: what it is worth depends on that bandwidth.
  bonus_coef: 2.0
  gamma: 1.0  # Algorithm 3 does not discount.
  planner: mppi
  planner_kwargs:
    n_samples: 200
    horizon: 30
    temperature: 0.2
    noise_std: 0.5477226  # A covariance of 0.3 I.
    # Algorithm 3 as printed:
    control_cost: 1.0
    normalize_scores: false
    noise_correlation: 0.0
    terminal_value: false
    single_policy: true
    follow_routes: false

MountainCarContinuous-v0:
  <<: *table
  env_kwargs: {max_episode_steps: 200}
  reward_fn: sb3_pcmlp.tasks.true_functions:mountain_car_continuous_reward
  termination_fn: sb3_pcmlp.tasks.true_functions:mountain_car_continuous_termination

Acrobot-v1:
  <<: *table
  reward_fn: sb3_pcmlp.tasks.true_functions:acrobot_reward
  termination_fn: sb3_pcmlp.tasks.true_functions:acrobot_termination
