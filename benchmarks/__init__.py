"""What fr-agent costs. `python -m benchmarks --help`, from the repository root, lists them."""
