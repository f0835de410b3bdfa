# Two more sparse tasks. They were held out from the defaults of 0.1.0 only; untouched.yml has today's.
steps: 8000
seeds: 5
eval_every: 500
stop_when_solved: true

envs: [pcmlp/RiverCrossing-v0, pcmlp/DoubleWell-v0]

algos:
  pcmlp:
  pcmlp-no-bonus:
    algo: pcmlp
    hyperparams: {bonus_coef: 0}
    seeds: 2
  # These policies change only every 2,048 steps.
  ppo: &on_policy {steps: 30000, eval_every: 2048}
  ppo-bonus:
    <<: *on_policy
    algo: ppo
    hyperparams: {vec_env_wrapper: sb3_pcmlp.VecCoverBonus}
  trpo: *on_policy
  sac: {steps: 10000, envs: [pcmlp/RiverCrossing-v0]}
  dqn: {steps: 30000, eval_every: 1000, envs: [pcmlp/DoubleWell-v0]}
