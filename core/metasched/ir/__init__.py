"""Workloads, targets, and the questions that can be asked of a block."""
