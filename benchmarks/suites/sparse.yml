# Sparse and deceptive tasks, with and without the bonus. The thresholds are those that the envs register.
steps: 8000
seeds: 10
eval_every: 500
stop_when_solved: true

envs: [pcmlp/SparseSwingUp-v0, pcmlp/DecoyField-v0, pcmlp/PressureVessel-v0]

algos:
  pcmlp:
  pcmlp-no-bonus:
    algo: pcmlp
    hyperparams: {bonus_coef: 0}
