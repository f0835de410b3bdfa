# The tasks that the defaults are judged on, in tiers. suites/headline.yml and suites/hard.yml define their envs.
#
# A `scale` is the mean return of random actions, which scores 0, and a reference, which scores 1. With
# `measure: success_rate`, both are shares of the episodes.

# The references are about the best that any run has reached, unless a comment gives another.
quick:
  Pendulum: {scale: [-1250, -140]}
  MountainCar: {scale: [-200, -98]}
  SparseSwingUp: {scale: [0, 120]}
  DoubleWell: {scale: [0, 105]}
  Kiln: {scale: [-95, -19]}
  # The best policy's chance to arrive within the time limit.
  FrozenLake: {scale: [0.01, 0.74]}
  # Every hint right.
  Tutor: {scale: [1.25, 10]}
  # A plain thermostat.
  House: {scale: [-4.7, -2.0]}
  # Its PI controller. Random actions earn -938, which would hide every difference that matters, so 0 is five times the
  # PI's cost.
  FourTanks: {scale: [-180, -36]}

# These run beside the quick ones. Locomotion's references are what published methods earn at about 50,000 steps.
full:
  LunarLander: {scale: [-180, 280]}
  reacher-hard: {scale: [10, 1000]}
  cartpole-swingup_sparse: {scale: [0, 800]}
  parking: {measure: success_rate, scale: [0, 1]}
  HalfCheetah: {steps: 10000, scale: [-280, 6750]}
  Hopper: {scale: [20, 3230]}
  Walker2d: {scale: [0, 2580]}
  PointMaze_Medium: {measure: success_rate, scale: [0, 1]}

# In the last two tiers, each reference is the best published mean return at twice our steps, among DHMBPO, MACURA, MBPO,
# TD-MPC2 and BRO. `same_steps` is the best at our steps.
records:
  HalfCheetah-half: {steps: 12500, scale: [-280, 7796], same_steps: 5170}
  Hopper-half: {steps: 12500, scale: [20, 2636], same_steps: 1101}
  Walker2d-half: {steps: 12500, scale: [0, 2379], same_steps: 652}
  walker-walk-half: {steps: 12500, scale: [40, 960], same_steps: 747}
  cheetah-run-half: {steps: 12500, scale: [5, 580], same_steps: 296}
  reacher-hard-half: {steps: 12500, scale: [10, 713], same_steps: 432}
  ball_in_cup-catch-half: {steps: 12500, scale: [100, 967], same_steps: 812}

hard:
  finger-spin-half: {scale: [0, 979], same_steps: 937}
  cartpole-swingup_sparse-half: {scale: [0, 797], same_steps: 617}
  hopper-stand-half: {scale: [2, 603], same_steps: 154}
  acrobot-swingup-half: {scale: [2, 244], same_steps: 104}
  Ant-half: {scale: [-140, 5225], same_steps: 3085}
  Humanoid-half: {scale: [120, 6901], same_steps: 1056}
