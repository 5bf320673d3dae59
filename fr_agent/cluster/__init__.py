"""The stateless reader that asks many daemons and merges their answers."""
