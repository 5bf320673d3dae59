"""What every adapter builds on. It knows no library but Python's own."""
