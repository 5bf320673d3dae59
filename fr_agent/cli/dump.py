import argparse
from contextlib import closing
from pathlib import Path

from fr_agent.cli import options as shared
from fr_agent.cluster.client import Client
from fr_agent.dumps.write import write_dump
from fr_agent.errors import AgentError
from fr_agent.text import count, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Read them with `torchfrtrace --prefix trace_ DIR` or `fr-agent analyze DIR`."
    parser.add_argument("folder", nargs="?", type=Path, default=Path("fr-dump"), metavar="DIR")
    parser.add_argument("--job", default="", help="needed when there are several")
    parser.add_argument("--epoch", type=int, metavar="N", help="an epoch from before a reset")
    shared.add_settings(parser, "socket", *shared.REMOTE)


def main(options: argparse.Namespace) -> int:
    with closing(Client(shared.settings(options))) as client:
        parts = list(client.records(options.job, all_epochs=options.epoch is not None))
    groups = {key: group for _, _, its in parts for key, group in its.items()}
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        for rank, records, _ in parts:
            kept = [record for record in records if options.epoch in (None, record.epoch)]
            write_dump(options.folder / f"trace_{rank}", kept, groups, rank)
    except OSError as error:
        raise AgentError(f"cannot write to {options.folder}: {error.strerror}") from error
    print(printable(f"Wrote {count(len(parts), 'dump')} to {options.folder}."))
    return 0
