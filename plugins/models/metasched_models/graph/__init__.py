"""The graph that both readers build, and the means to build and evaluate it."""
