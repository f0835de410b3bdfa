# RL Zoo settings for PCMLP: budgets and env options. The algorithm has one set of defaults, which follow the task.

default:
  n_timesteps: 10000
  policy: MlpPolicy

InvertedPendulum-v5:
  n_timesteps: 5000
  policy: MlpPolicy

Reacher-v5:
  n_timesteps: 15000
  policy: MlpPolicy

Hopper-v5: &locomotion
  n_timesteps: 50000
  policy: MlpPolicy

HalfCheetah-v5: *locomotion

Walker2d-v5: *locomotion

Ant-v5:
  <<: *locomotion
  env_kwargs: {include_cfrc_ext_in_observation: false}

# Run these three with --gym-packages gymnasium_robotics.
PointMaze_Medium-v3:
  n_timesteps: 30000
  policy: MultiInputPolicy

FetchReach-v4:
  n_timesteps: 2000
  policy: MultiInputPolicy

FetchPush-v4:
  n_timesteps: 40000
  policy: MultiInputPolicy

pcmlp/CornerMaze-v0:
  n_timesteps: 20000
  policy: MultiInputPolicy
  # The task is to cover the maze.
  reward_free: true

pcmlp/CornerAntMaze-v0:
  n_timesteps: 100000
  policy: MultiInputPolicy
  reward_free: true

pcmlp/HandEgg-v0:
  n_timesteps: 200000
  policy: MultiInputPolicy
