"""The programs that the stress runs start. Each is run by its path, in any interpreter."""
