# RL Zoo settings for PCMLP. An env's entry replaces `default`, and whatever it leaves out keeps PCMLP's own default.

default:
  n_timesteps: 10000
  policy: MlpPolicy

InvertedPendulum-v5:
  n_timesteps: 5000
  policy: MlpPolicy

Reacher-v5:
  n_timesteps: 15000
  policy: MlpPolicy
  gamma: 0.95
  bonus_coef: 1

# Locomotion: a larger model that favours the newest steps, and one policy with a mild bonus.
Hopper-v5: &hopper
  n_timesteps: 50000
  policy: MlpPolicy
  steps_per_iteration: 1000
  gradient_steps: 1000
  learning_rate: 0.003
  bonus_coef: 0.5
  recent_share: 0.5
  dynamics_kwargs: {net_arch: [160, 160], loss_steps: 1}
  planner_kwargs: {n_updates: 40, horizon: 64, max_drift: 100, single_policy: true}

Walker2d-v5: *hopper

Ant-v5:
  <<: *hopper
  env_kwargs: {include_cfrc_ext_in_observation: false}

# With six actions, the default entropy term keeps the policy too noisy to run. A lower gamma or a larger bonus lets the
# cheetah flip onto its back, where it wastes the rest of the episode.
HalfCheetah-v5:
  n_timesteps: 50000
  policy: MlpPolicy
  steps_per_iteration: 1000
  gradient_steps: 500
  learning_rate: 0.003
  bonus_coef: 0.1
  recent_share: 0.3
  dynamics_kwargs: {net_arch: [200, 200], loss_steps: 1, n_members: 2}
  planner_kwargs:
    {n_updates: 32, horizon: 48, max_drift: 100, ent_coef: 0, target_kl: 0.07, gae_lambda: 0.9, single_policy: true}

# A small policy does not learn the way between every two places, while MPPI reads it off the route map.
# Run it with --gym-packages gymnasium_robotics.
PointMaze_Medium-v3:
  n_timesteps: 30000
  policy: MultiInputPolicy
  n_envs: 5
  steps_per_iteration: 1000
  planner: mppi
  planner_kwargs: {n_samples: 16, noise_std: 0.7, noise_correlation: 0.9, terminal_value: false}

pcmlp/CornerMaze-v0:
  n_timesteps: 20000
  policy: MultiInputPolicy
  reward_free: true

# It runs end to end, and is not tuned.
pcmlp/HandEgg-v0:
  n_timesteps: 100000
  policy: MultiInputPolicy
  n_envs: 10
  steps_per_iteration: 5000
  gradient_steps: 800
  learning_rate: 0.003
  gamma: 0.95
  bonus_coef: 1
  dynamics_kwargs: {net_arch: [200, 200], loss_steps: 1, n_members: 2}
  policy_kwargs: {log_std_init: -1}
  planner_kwargs:
    {n_updates: 30, horizon: 8, max_drift: 100, ent_coef: 0, target_kl: 0.2, gae_lambda: 0.8, single_policy: true}
