# MBPO and PETS with their packaged settings.
seeds: 3
steps: 5000
eval_every: 500
stop_when_solved: true

envs:
  Pendulum-v1: {threshold: -200}
  MountainCarContinuous-v0: {threshold: 90, eval_every: 2500}
  InvertedPendulum-v5: {threshold: 1000, steps: 10000}

algos:
  mbpo:
  pets:
    envs: [Pendulum-v1, MountainCarContinuous-v0]
  pets-true-dynamics:
    algo: pets
    envs:
      Pendulum-v1:
        hyperparams: {dynamics_fn: "sb3_pcmlp.tasks.true_functions:pendulum_dynamics"}
      MountainCarContinuous-v0:
        hyperparams: {dynamics_fn: "sb3_pcmlp.tasks.true_functions:mountain_car_continuous_dynamics"}
