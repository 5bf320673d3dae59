"""Adapters for the interpreter and its process."""
