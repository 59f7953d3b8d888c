"""Running a space's rules over a workload."""
