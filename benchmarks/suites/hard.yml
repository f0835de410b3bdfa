# Sparse rewards and hard bodies, for half the steps of the published records.
steps: 25000
seeds: 3
eval_every: 2500
eval_episodes: 5

envs:
  finger-spin: {id: dmc/finger-spin-v0}
  cartpole-swingup_sparse: {id: dmc/cartpole-swingup_sparse-v0}
  hopper-stand: {id: dmc/hopper-stand-v0}
  acrobot-swingup: {id: dmc/acrobot-swingup-v0, eval_episodes: 10}
  # As in the records, these two show no contact forces and no inertias.
  Ant: {id: Ant-v5, env_kwargs: {include_cfrc_ext_in_observation: false}}
  Humanoid:
    id: Humanoid-v5
    env_kwargs:
      include_cfrc_ext_in_observation: false
      include_cinert_in_observation: false
      include_cvel_in_observation: false
      include_qfrc_actuator_in_observation: false
  Ant-stock: {id: Ant-v5}
  Humanoid-stock: {id: Humanoid-v5}

algos:
  pcmlp:
  pcmlp-random-net:
    algo: pcmlp
    hyperparams: {feature_map: random_net}
    envs: &with_records [finger-spin, cartpole-swingup_sparse, hopper-stand, acrobot-swingup, Ant, Humanoid]
  pcmlp-no-bonus:
    algo: pcmlp
    hyperparams: {bonus_coef: 0}
    envs: *with_records
