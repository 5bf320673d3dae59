"""Runs the stress job with each seed, and stops at the first that shows harm."""

import argparse
import io
import sys
from contextlib import redirect_stdout

from tests.harness import Lab
from tests.stress import trial


def main():
    parser = argparse.ArgumentParser("python -m tests.stress", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=int, metavar="SEED")
    parser.add_argument("--seconds", type=float, default=60, help="for each seed (60)")
    parser.add_argument("--python", default=sys.executable, help="one with torch and numpy")
    options = parser.parse_args()
    for seed in options.seeds:
        lab = Lab()
        try:
            figures = trial.run(lab, options.python, seed, options.seconds)
        finally:
            with redirect_stdout(io.StringIO()):
                lab.close()
        for rank, own in enumerate(figures):
            print(
                f"seed {seed}, rank {rank}: {own['steps']} steps, {own['finalized']} finalizers, "
                f"{own['suspensions']} suspensions, {own['samples'] / own['seconds']:.0f} samples "
                "a second",
                flush=True,
            )


if __name__ == "__main__":
    main()
