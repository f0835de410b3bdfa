# bonus_coef over two orders of magnitude around its default of 15, on a sparse task and a dense one.
seeds: 3
eval_every: 500
stop_when_solved: true

envs:
  MountainCarContinuous-v0: {threshold: 90, steps: 3000}
  Pendulum-v1: {threshold: -200, steps: 2000}

algos:
  coef-001.5: {algo: pcmlp, hyperparams: {bonus_coef: 1.5}}
  coef-005: {algo: pcmlp, hyperparams: {bonus_coef: 5}}
  coef-015: {algo: pcmlp, hyperparams: {bonus_coef: 15}}
  coef-050: {algo: pcmlp, hyperparams: {bonus_coef: 50}}
  coef-150: {algo: pcmlp, hyperparams: {bonus_coef: 150}}
