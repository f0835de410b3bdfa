"""Planning on a map of where real steps have led, for envs that are slow to cross."""
