# The README's tasks, and three more that have published records. Other suites hold the peers that are not here.
seeds: 3
eval_every: 500

envs:
  Pendulum: {id: Pendulum-v1, steps: 1500, seeds: 5}
  MountainCar: {id: MountainCar-v0, steps: 4500, seeds: 5}
  SparseSwingUp: {id: pcmlp/SparseSwingUp-v0, steps: 4500, seeds: 5}
  DoubleWell: {id: pcmlp/DoubleWell-v0, steps: 6000, seeds: 5}
  Kiln: {id: pcmlp/Kiln-v0, steps: 3000, seeds: 5}
  FrozenLake: {id: FrozenLake-v1, steps: 3000, seeds: 5, eval_episodes: 100}
  Tutor: {id: pcmlp/Tutor-v0, steps: 3000, seeds: 5}
  House: {id: pcmlp/House-v0, steps: 2000, seeds: 5, eval_episodes: 30}
  # The plant never ends an episode by itself.
  FourTanks: {id: pcmlp/FourTanks-v0, env_kwargs: {max_episode_steps: 240}, steps: 3000, seeds: 5, eval_episodes: 5}
  LunarLander: {id: LunarLander-v3, steps: 15000, eval_every: 1250}
  parking: {id: "highway_env:parking-v0", steps: 10000, eval_every: 2500, eval_episodes: 20}
  PointMaze_Medium: {id: "gymnasium_robotics:PointMaze_Medium-v3", steps: 15000, eval_every: 2500, eval_episodes: 20}
  HalfCheetah: &body {id: HalfCheetah-v5, steps: 12500, eval_every: 1250, eval_episodes: 5}
  Hopper: {<<: *body, id: Hopper-v5, steps: 25000}
  Walker2d: {<<: *body, id: Walker2d-v5, steps: 25000}
  # DM Control holds each action for two of its own steps.
  walker-walk: {<<: *body, id: dmc/walker-walk-v0}
  cheetah-run: &control {<<: *body, id: dmc/cheetah-run-v0, eval_every: 2500}
  reacher-hard: {<<: *control, id: dmc/reacher-hard-v0, eval_episodes: 10}
  ball_in_cup-catch: {<<: *control, id: dmc/ball_in_cup-catch-v0}

algos:
  pcmlp:
