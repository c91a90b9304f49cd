"""Jobs and sweeps: they request trials, select models, and record results."""
