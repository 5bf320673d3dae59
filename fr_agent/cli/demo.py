import argparse
import importlib.util
import os
import socket
import sys
import tempfile
from pathlib import Path

from fr_agent import cli
from fr_agent.demo import train
from fr_agent.errors import AgentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    faults = "; ".join(f"{name}: {text}" for name, text in train.FAULTS.items())
    parser.add_argument(
        "fault", nargs="?", default="hang", choices=train.FAULTS, metavar="FAULT", help=faults
    )


def main(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise AgentError("the demo needs PyTorch", "Run `pip install torch`; a CPU build will do.")
    print(f"Starting four CPU ranks, in which {train.FAULTS[options.fault]}.", flush=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(FR_AGENT_JOB="demo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    # The launcher's own tracebacks would bury the verdict.
    quiet = ["sh", "-c", 'exec "$@" 2>"$0"']
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", train.__file__, options.fault]
    with tempfile.TemporaryDirectory() as folder:
        log, report = Path(folder, "stderr"), Path(folder, "report.json")
        agent = ["run", "--stall-after", "3", "--abort-on-hang", "--report", str(report), "--"]
        cli.main([*agent, *quiet, str(log), *torchrun])
        if '"culprit_ranks"' not in report.read_text():
            raise AgentError("the demo's job gave no finding", log.read_text()[-2000:])
    return 0
