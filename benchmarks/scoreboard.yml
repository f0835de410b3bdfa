# The tasks that the defaults are judged on. scoreboard.py runs them.
#
# Beside the options of a suite, each task has a `scale`: the mean return of random actions, which scores 0, and a
# reference, which scores 1. With `measure: success_rate`, both are shares of the episodes.
eval_every: 500
eval_episodes: 10

# The references are about the best that any run has reached, unless a comment gives another.
quick:
  Pendulum: {id: Pendulum-v1, steps: 1500, scale: [-1250, -140]}
  MountainCar: {id: MountainCar-v0, steps: 4500, scale: [-200, -98]}
  SparseSwingUp: {id: pcmlp/SparseSwingUp-v0, steps: 4500, scale: [0, 120]}
  DoubleWell: {id: pcmlp/DoubleWell-v0, steps: 6000, scale: [0, 105]}
  Kiln: {id: pcmlp/Kiln-v0, steps: 3000, scale: [-95, -19]}
  # The best policy's chance to arrive within the time limit.
  FrozenLake: {id: FrozenLake-v1, steps: 3000, eval_episodes: 100, scale: [0.01, 0.74]}
  # Every hint right.
  Tutor: {id: pcmlp/Tutor-v0, steps: 3000, scale: [1.25, 10]}
  # A plain thermostat.
  House: {id: pcmlp/House-v0, steps: 2000, eval_episodes: 30, scale: [-4.7, -2.0]}
  # Its PI controller. The plant never ends an episode by itself. Random actions earn -938, which would hide every
  # difference that matters, so 0 is five times the PI's cost.
  FourTanks: {id: pcmlp/FourTanks-v0, env_kwargs: {max_episode_steps: 240}, steps: 3000, eval_episodes: 5, scale: [-180, -36]}

# These run beside the quick ones. Locomotion's references are the best published returns at 50,000 steps.
full:
  LunarLander: {id: LunarLander-v3, steps: 15000, eval_every: 1250, scale: [-180, 280]}
  reacher-hard: {id: dmc/reacher-hard-v0, steps: 12500, eval_every: 1250, eval_episodes: 5, scale: [10, 1000]}
  cartpole-swingup_sparse:
    {id: dmc/cartpole-swingup_sparse-v0, steps: 25000, eval_every: 2500, eval_episodes: 5, scale: [0, 800]}
  parking:
    {id: "highway_env:parking-v0", steps: 10000, eval_every: 2000, measure: success_rate, scale: [0, 1]}
  HalfCheetah: {id: HalfCheetah-v5, steps: 10000, eval_every: 1000, eval_episodes: 3, scale: [-280, 6750]}
  Hopper: {id: Hopper-v5, steps: 25000, eval_every: 2500, eval_episodes: 5, scale: [20, 3230]}
  Walker2d: {id: Walker2d-v5, steps: 25000, eval_every: 2500, eval_episodes: 5, scale: [0, 2580]}
  PointMaze_Medium:
    id: "gymnasium_robotics:PointMaze_Medium-v3"
    steps: 15000
    eval_every: 2500
    eval_episodes: 20
    measure: success_rate
    scale: [0, 1]

# Half the steps of the published records. Each reference is the best published mean return at 25,000 steps, among
# DHMBPO, MACURA, MBPO, TD-MPC2 and BRO. DM Control holds each action for two of its own steps.
records:
  HalfCheetah-half: &half {id: HalfCheetah-v5, steps: 12500, eval_every: 2500, eval_episodes: 5, scale: [-280, 7796]}
  Hopper-half: {<<: *half, id: Hopper-v5, scale: [20, 2636]}
  Walker2d-half: {<<: *half, id: Walker2d-v5, scale: [0, 2379]}
  walker-walk-half: {<<: *half, id: dmc/walker-walk-v0, scale: [40, 960]}
  cheetah-run-half: {<<: *half, id: dmc/cheetah-run-v0, scale: [5, 580]}
  reacher-hard-half: {<<: *half, id: dmc/reacher-hard-v0, eval_episodes: 10, scale: [10, 713]}
  ball_in_cup-catch-half: {<<: *half, id: dmc/ball_in_cup-catch-v0, scale: [100, 967]}

# Sparse rewards and hard bodies, against the records at 50,000 steps. Those are of Ant and Humanoid without contact
# forces and inertias in the observation.
hard:
  finger-spin-half: &hard {id: dmc/finger-spin-v0, steps: 25000, eval_every: 2500, eval_episodes: 5, scale: [0, 979]}
  cartpole-swingup_sparse-half: {<<: *hard, id: dmc/cartpole-swingup_sparse-v0, scale: [0, 797]}
  hopper-stand-half: {<<: *hard, id: dmc/hopper-stand-v0, scale: [2, 603]}
  acrobot-swingup-half: {<<: *hard, id: dmc/acrobot-swingup-v0, eval_episodes: 10, scale: [2, 244]}
  Ant-half: {<<: *hard, id: Ant-v5, env_kwargs: {include_cfrc_ext_in_observation: false}, scale: [-140, 5225]}
  Humanoid-half:
    <<: *hard
    id: Humanoid-v5
    env_kwargs:
      include_cfrc_ext_in_observation: false
      include_cinert_in_observation: false
      include_cvel_in_observation: false
      include_qfrc_actuator_in_observation: false
    scale: [120, 6901]
