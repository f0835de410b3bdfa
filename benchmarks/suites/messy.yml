# Plants as they really are: late, noisy, partly hidden, misread, or ruled by chance. Every algorithm has its defaults.
# The thresholds are those that the envs register.
steps: 5000
seeds: 5
eval_every: 500
eval_episodes: 30
stop_when_solved: true

envs: [pcmlp/Kiln-v0, pcmlp/Gantry-v0, pcmlp/Upkeep-v0]

algos:
  pcmlp:
  # This policy changes only every 2,048 steps.
  ppo: {steps: 30000, seeds: 3, eval_every: 2048}
