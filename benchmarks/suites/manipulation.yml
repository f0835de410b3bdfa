# A robot arm with sparse rewards, on the defaults. An episode counts as a success if it ends at its goal.
eval_episodes: 50
tuned: true
gym_packages: [gymnasium_robotics]

envs:
  FetchReach-v4: {steps: 2000, seeds: 5, eval_every: 500}

algos: [pcmlp]
