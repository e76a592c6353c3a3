"""Training: what to run (scaling, schedule, groups), the one loop, and what keeps a run alive."""
