# RL Zoo settings for MBPO. An env's entry replaces `default`, and whatever it leaves out keeps MBPO's own default.
# The entries use smaller networks and fewer updates than the published settings, to fit on a CPU.
#
# Our MBPO also departs from the published one in these ways:
# - `target_entropy` is SAC's, minus the number of actions. Published: -3 on HalfCheetah, -1 on Hopper and -0.05 on
#   InvertedPendulum.
# - `learning_starts` is 250 to 1,000. Published: 5,000 on locomotion.
# - `gradient_steps` is 20, or 10 in the smaller entries. Published: 40 on HalfCheetah and 20 on Hopper.
# - `rollouts_per_step` is 100 in the entries for the pendulums and the car. Published: 400.
# - A fit takes a fixed number of steps on the β-NLL, which converges sooner. Published: the NLL, with early stopping.
# - Reward and termination have a network of their own. Published: the ensemble predicts the reward, and termination
#   is given, as with `termination_fn`.

default:
  n_timesteps: 10000
  policy: MlpPolicy

Pendulum-v1: &small
  n_timesteps: 5000
  policy: MlpPolicy
  learning_starts: 250
  learning_rate: 0.001
  gradient_steps: 10
  rollouts_per_step: 100
  model_learning_rate: 0.005
  dynamics_kwargs: {net_arch: [96, 96]}
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}

MountainCarContinuous-v0: *small

InvertedPendulum-v5:
  <<: *small
  n_timesteps: 10000

HalfCheetah-v5:
  n_timesteps: 50000
  policy: MlpPolicy
  learning_starts: 1000
  learning_rate: 0.001
  gradient_steps: 10
  model_learning_rate: 0.003
  dynamics_kwargs: {net_arch: [200, 200]}
  policy_kwargs: {net_arch: [128, 128], optimizer_kwargs: {fused: true}}

# The published schedule of rollout lengths.
Hopper-v5:
  n_timesteps: 100000
  policy: MlpPolicy
  rollout_length: [[20000, 1], [100000, 15]]
