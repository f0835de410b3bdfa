"""Planning a policy network with sb3-contrib's TRPO."""
