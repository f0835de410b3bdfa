"""Whether an agent is learning, and if not, why."""
