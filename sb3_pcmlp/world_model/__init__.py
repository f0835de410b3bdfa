"""The learned world: its dynamics, and the task that is set in it."""
