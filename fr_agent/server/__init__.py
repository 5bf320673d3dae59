"""The daemon's gRPC services and what it sees of the ranks from outside."""
