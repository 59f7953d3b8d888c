"""The search loop and its strategies."""
