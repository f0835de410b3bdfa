# The packaged HalfCheetah entry without its favour for recent steps. Compare it with the same seed in mujoco.yml.
steps: 50000
seeds: 1
eval_every: 5000
eval_episodes: 5
tuned: true

envs:
  HalfCheetah-v5: {threshold: 4000}

algos:
  pcmlp-no-recent:
    algo: pcmlp
    hyperparams: {recent_share: 0}
