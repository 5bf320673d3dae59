"""Stress runs, each started as `python -m benchmarks.stress.NAME`. None of them runs in CI."""
