# Sparse and deceptive tasks. Nobody has tuned settings for them, so every algorithm has its defaults.
# The thresholds are those that the envs register.
steps: 8000
seeds: 5
eval_every: 500
stop_when_solved: true

envs: [pcmlp/SparseSwingUp-v0, pcmlp/DecoyField-v0, pcmlp/PressureVessel-v0, pcmlp/RiverCrossing-v0, pcmlp/DoubleWell-v0]

algos:
  pcmlp:
  pcmlp-random-net:
    algo: pcmlp
    hyperparams: {feature_map: random_net}
  pcmlp-no-bonus:
    algo: pcmlp
    hyperparams: {bonus_coef: 0}
  # These policies change only every 2,048 steps.
  ppo: &on_policy {steps: 30000, eval_every: 2048}
  ppo-bonus:
    <<: *on_policy
    algo: ppo
    hyperparams: {vec_env_wrapper: sb3_pcmlp.VecCoverBonus}
  trpo: *on_policy
  sac:
    envs:
      pcmlp/SparseSwingUp-v0: {steps: 15000}
      pcmlp/DecoyField-v0: {steps: 20000}
      pcmlp/PressureVessel-v0: {steps: 10000}
      pcmlp/RiverCrossing-v0: {steps: 10000}
  dqn: {steps: 30000, eval_every: 1000, envs: [pcmlp/DoubleWell-v0]}
