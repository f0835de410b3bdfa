"""Stable-Baselines3's contract, which all our algorithms share: settings, real steps among callbacks, and saving."""
