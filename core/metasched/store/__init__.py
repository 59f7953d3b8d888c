"""Tuning records in SQLite."""
