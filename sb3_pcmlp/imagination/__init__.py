"""Steps in the learned world: rollouts, episodes and where they start."""
