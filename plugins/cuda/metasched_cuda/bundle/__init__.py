"""Measuring elsewhere: write.py makes a bundle, measure.py runs it, results.py reads it."""
