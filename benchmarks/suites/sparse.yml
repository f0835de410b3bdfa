# Sparse and deceptive tasks, with and without the bonus. The thresholds are those that the envs register.
steps: 8000
seeds: 5
eval_every: 500
stop_when_solved: true

envs: [pcmlp/SparseSwingUp-v0, pcmlp/DecoyField-v0, pcmlp/PressureVessel-v0]

algos:
  pcmlp:
  pcmlp-no-bonus:
    algo: pcmlp
    seeds: 3
    hyperparams: {bonus_coef: 0}
