# A sparse maze with random starts and goals. An episode counts as a success if it ends at its goal.
steps: 15000
seeds: 3
eval_every: 15000
eval_episodes: 30
tuned: true
gym_packages: [gymnasium_robotics]

envs: [PointMaze_Medium-v3]

algos:
  # With the settings that 0.1.0 packaged.
  pcmlp:
    hyperparams: {n_envs: 5, steps_per_iteration: 1000, planner: mppi, planner_kwargs: {n_samples: 16, noise_std: 0.7,
            noise_correlation: 0.9, terminal_value: false}}
  # RL Zoo has no settings for this env, so these are SB3's defaults. Hindsight goals are SAC's usual aid in a goal env.
  ppo:
  sac-her:
    algo: sac
    hyperparams: {learning_starts: 1000, replay_buffer_class: HerReplayBuffer}
