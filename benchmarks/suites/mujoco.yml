# MuJoCo with the packaged settings. Reward and termination are learned.
steps: 50000
seeds: 3
eval_every: 5000
tuned: true

envs:
  InvertedPendulum-v5: {threshold: 1000, steps: 5000, seeds: 5, eval_every: 500, stop_when_solved: true}
  Reacher-v5: {threshold: -5, steps: 15000, eval_every: 1000, eval_episodes: 30, stop_when_solved: true}
  HalfCheetah-v5: {threshold: 4000, eval_episodes: 5}
  Hopper-v5: {threshold: 2000}
  Walker2d-v5: {seeds: 1}
  Ant-v5: {seeds: 1, eval_episodes: 5}

algos: [pcmlp]
