# RL Zoo settings for PCMLP. An env's entry replaces `default`, and whatever it leaves out keeps PCMLP's own default.

default:
  n_timesteps: 10000
  policy: MlpPolicy
