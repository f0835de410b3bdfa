# Baselines for the scoreboard's maze, with random starts and goals. An episode counts as a success if it ends at its goal.
steps: 15000
seeds: 3
eval_every: 15000
eval_episodes: 30
tuned: true
gym_packages: [gymnasium_robotics]

envs: [PointMaze_Medium-v3]

algos:
  # RL Zoo has no settings for this env, so these are SB3's defaults. Hindsight goals are SAC's usual aid in a goal env.
  ppo:
  sac-her:
    algo: sac
    hyperparams: {learning_starts: 1000, replay_buffer_class: HerReplayBuffer}
