# The paper's Figure 5: TRPO on random-network features against MPPI on Fourier features, at equal real steps.
steps: 10000
seeds: 3
eval_every: 1000
eval_episodes: 5

envs:
  MountainCarContinuous-200: {id: MountainCarContinuous-v0, threshold: 90}

algos:
  table4-trpo: {algo: pcmlp, preset: table4}
  table5-mppi: {algo: pcmlp, preset: table5}
