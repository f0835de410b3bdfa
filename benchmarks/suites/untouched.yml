# Public envs that had no part in choosing the defaults. They were picked before any run, and none was dropped.
# Swimmer had been run once, with version 0.3.0.
steps: 10000
seeds: 3
eval_every: 2500
eval_episodes: 5

envs:
  InvertedDoublePendulum-v5:
  dmc/fish-upright-v0:
  dmc/finger-turn_easy-v0: {eval_episodes: 20}
  dmc/walker-run-v0:
  Swimmer-v5:
  # The env has no time limit of its own.
  CliffWalking-v1: {env_kwargs: {max_episode_steps: 200}}

algos: [pcmlp]
