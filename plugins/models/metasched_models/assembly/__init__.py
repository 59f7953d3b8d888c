"""A model's kernels as a whole: its weights, its memory and its timing."""
