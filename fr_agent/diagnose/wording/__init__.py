"""Puts causes into words. Nothing here decides anything, and no other code reads these words."""
