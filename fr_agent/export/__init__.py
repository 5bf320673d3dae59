"""Every output: terminal, metrics, traces and pages."""
