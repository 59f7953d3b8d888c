"""What rules are written in: the schedule, its sample sites and plans, and the trace it leaves."""
