"""Manifests, and running a space's rules over a workload."""
