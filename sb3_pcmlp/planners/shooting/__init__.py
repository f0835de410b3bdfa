"""Planning anew at every step, by MPPI or CEM."""
