"""Predicting which candidates are fast."""
