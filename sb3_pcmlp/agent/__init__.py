"""The parts that :class:`~sb3_pcmlp.PCMLP` holds. Each has one job and its own state, and none is handed the agent."""
