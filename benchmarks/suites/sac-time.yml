# What a step costs SAC on the locomotion tasks, with RL Zoo's settings but no warm-up. It is the same at any step.
steps: 3000
seeds: 1
eval_every: 3000
eval_episodes: 1

envs: [Hopper-v5, HalfCheetah-v5]

algos:
  sac:
    hyperparams: {learning_starts: 0}
