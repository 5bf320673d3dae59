"""What the daemon remembers: rings, ranks, jobs and saved incidents."""
