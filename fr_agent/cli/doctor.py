import argparse
import sys

from fr_agent import doctor
from fr_agent.cli import options as shared
from fr_agent.export import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--python", default=sys.executable, help="the job's Python, if another")
    shared.add_settings(parser, "socket", "state_dir", "gpu")


def main(options: argparse.Namespace) -> int:
    print(terminal.table(list(doctor.examine(shared.settings(options), options.python))), end="")
    return 0
