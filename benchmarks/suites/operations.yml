# Stock and queues, each beside its tuned textbook rule, which meets the same episodes.
steps: 10000
seeds: 3
eval_every: 10000
eval_episodes: 200

envs:
  Store: {id: pcmlp/Store-v0}
  Store-long-lead: {id: pcmlp/Store-v0, env_kwargs: {lead_time: 8, has_backorders: true}}
  Queues: {id: pcmlp/Queues-v0}

algos:
  pcmlp:
  base-stock: {algo: "sb3_pcmlp.tasks.operations:base_stock", envs: [Store]}
  long-base-stock: {algo: "sb3_pcmlp.tasks.operations:long_base_stock", envs: [Store-long-lead]}
  shortest-delay: {algo: "sb3_pcmlp.tasks.operations:shortest_delay", envs: [Queues]}
