"""Adapters for processes that start others: ranks, and the workers of ranks."""
