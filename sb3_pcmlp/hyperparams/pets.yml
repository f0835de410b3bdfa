# RL Zoo settings for PETS. An env's entry replaces `default`, and whatever it leaves out keeps PETS's own default.
#
# Beside its smaller sizes, our PETS departs from the published one in these ways:
# - A plan's return is discounted. `gamma: 1` matches the published one.
# - A plan's noise is correlated in time. `noise_correlation: 0` in `planner_kwargs` matches it.
# - CEM's refit keeps nothing of the previous mean and variance. Published: 0.1.
#
# The PC-MLP paper's appendix does not define its "PETS-GT". Give `reward_fn` to read it as the true reward, and
# `dynamics_fn` too to read it as the true dynamics. sb3_pcmlp.tasks.true_functions has both for two envs. Either way,
# actions are random until the first iteration has ended.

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
