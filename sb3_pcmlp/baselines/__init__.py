"""The model-based algorithms that PC-MLP is compared with."""
