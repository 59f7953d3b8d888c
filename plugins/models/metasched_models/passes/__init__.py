"""Rewrites of a graph, and the analyses that they rest on."""
