# Three public envs that had no part in choosing the defaults.
steps: 10000
seeds: 1
eval_every: 2500

envs: [Pusher-v5, BipedalWalker-v3, dmc/pendulum-swingup-v0]

algos: [pcmlp]
