"""Real values for what steers shapes and branches, as the simulated card computes none."""
