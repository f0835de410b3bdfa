# Three public envs that had no part in choosing the defaults, and had never been run before.
steps: 10000
seeds: 3
eval_every: 2500

envs:
  Swimmer-v5: {eval_episodes: 5}
  dmc/point_mass-easy-v0:
  Taxi-v4:

algos: [pcmlp]
