"""How reports leave the process: over gRPC to the daemon, and in files that outlive both."""
