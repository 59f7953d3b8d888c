"""Checking a model against its framework: the examples, the runs and the judges."""
