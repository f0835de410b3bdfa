# RL Zoo settings for PETS. An env's entry replaces `default`, and whatever it leaves out keeps PETS's own default.

default:
  n_timesteps: 5000
  policy: MlpPolicy

# PETS is given the true reward, as in its paper. Add `dynamics_fn` for the true dynamics as well.
Pendulum-v1:
  n_timesteps: 2000
  policy: MlpPolicy
  reward_fn: "sb3_pcmlp.tasks.true_functions:pendulum_reward"

MountainCarContinuous-v0:
  n_timesteps: 5000
  policy: MlpPolicy
  reward_fn: "sb3_pcmlp.tasks.true_functions:mountain_car_continuous_reward"
  termination_fn: "sb3_pcmlp.tasks.true_functions:mountain_car_continuous_termination"
