# A sparse maze with random starts and goals. An episode counts as a success if it ends at its goal.
steps: 15000
seeds: 3
eval_every: 15000
eval_episodes: 30
tuned: true
gym_packages: [gymnasium_robotics]

envs: [PointMaze_Medium-v3]

algos: [pcmlp]
