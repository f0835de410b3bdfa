# The paper's Table 4: MountainCar and Acrobot, planned with TRPO. What the table leaves open keeps our default.

default: &table
  policy: MlpPolicy
  n_timesteps: 30000  # 15 iterations
  steps_per_iteration: 2000
  buffer_size: 30000
  learning_rate: 0.001
  gradient_steps: 100
  recent_share: 0
  history: 0
  dynamics: ensemble
  dynamics_kwargs: {net_arch: [500, 500], n_members: 1, loss_steps: 2}
  feature_map: random_net
  cover_reg: 0.01
  normalize_bonus: false
  # The table's 5 does not carry over: it multiplies features of a scale that the paper does not give. Ours have norm 1.
  bonus_coef: 0.2
  policy_kwargs: {net_arch: [32, 32]}
  planner: trpo
  planner_kwargs:
    n_updates: 40
    learning_rate: 0.0003  # TRPO's policy step has no learning rate, so the table's goes to the critic.
    single_policy: true
    follow_routes: false
    ent_coef: 0
    # Not in the table. At that rate the critic needs more steps, and longer rollouts lean on it less.
    n_critic_updates: 8
    batch_size: 128
    n_envs: 64
    n_steps: 64
    horizon: 100

MountainCarContinuous-v0:
  <<: *table
  env_kwargs: {max_episode_steps: 200}
  reward_fn: sb3_pcmlp.tasks.true_functions:mountain_car_continuous_reward
  termination_fn: sb3_pcmlp.tasks.true_functions:mountain_car_continuous_termination

Acrobot-v1:
  <<: *table
  reward_fn: sb3_pcmlp.tasks.true_functions:acrobot_reward
  termination_fn: sb3_pcmlp.tasks.true_functions:acrobot_termination
