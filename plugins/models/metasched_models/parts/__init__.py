"""Models that cannot be compiled whole, for either reader."""
