# Classic control and the sparse tasks against model-free baselines, with RL Zoo's settings where it has some.
# PCMLP's own rows are in targets.yml and sparse.yml.
seeds: 5
steps: 50000
eval_every: 500
stop_when_solved: true

envs:
  MountainCarContinuous-v0: {threshold: 90}
  Pendulum-v1: {threshold: -200}
  MountainCar-v0: {threshold: -120}
  Acrobot-v1: {threshold: -100}
  CartPole-v1: {threshold: 475}
  pcmlp/SparseSwingUp-v0:
  pcmlp/DecoyField-v0:
  pcmlp/PressureVessel-v0:

algos:
  ppo:
  ppo-bonus:
    algo: ppo
    hyperparams: {vec_env_wrapper: sb3_pcmlp.VecCoverBonus}
  trpo:
  dqn:
    envs: [MountainCar-v0, Acrobot-v1, CartPole-v1]
  sac:
    steps: 25000
    envs: [MountainCarContinuous-v0, Pendulum-v1, pcmlp/SparseSwingUp-v0, pcmlp/DecoyField-v0, pcmlp/PressureVessel-v0]
