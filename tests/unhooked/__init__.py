"""Real jobs that run without the hook, for `inspect` and for `analyze` of their logs."""
