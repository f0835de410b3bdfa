# The paper's Table 3: what the same number of real steps costs each model-based method.
steps: 5000
seeds: 3
eval_every: 500

envs:
  MountainCarContinuous-v0: {threshold: 90}

algos:
  pcmlp:
  mbpo:
  # An episode that PETS fails costs as much to evaluate as 1,000 steps of training.
  pets: &pets {eval_every: 5000, eval_episodes: 1}
  pets-true-dynamics:
    <<: *pets
    algo: pets
    hyperparams: {dynamics_fn: "sb3_pcmlp.tasks.true_functions:mountain_car_continuous_dynamics"}
