"""Runs other people's tests with and without the hook, and compares each outcome."""
