"""Real steps: how they are taken, checked and kept."""
