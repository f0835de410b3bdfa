"""The benchmark runner behind ``python -m sb3_pcmlp benchmark``. The command and its files are its interface."""
