"""How the real steps are shared between the task policy and the explorer, and which task policy is kept."""
