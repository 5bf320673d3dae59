"""`hasty.py SECONDS SCRIPT ...` runs a rank's script with a short timeout for every group."""

import functools
import os
import runpy
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist


def with_timeout(make, seconds):
    @functools.wraps(make)
    def hasty(*arguments, **options):
        return make(*arguments, **options | {"timeout": timedelta(seconds=seconds)})

    return hasty


if __name__ == "__main__":
    for name in ("init_process_group", "new_group", "split_group"):
        setattr(dist, name, with_timeout(getattr(dist, name), float(sys.argv[1])))
    del sys.argv[:2]
    sys.path[0] = os.path.dirname(sys.argv[0])
    Path(os.environ["SCRATCH"], f"began{os.environ.get('RANK', '')}").touch()
    # A rank that is slow to import torch would use the timeout up.
    while len(list(Path(os.environ["SCRATCH"]).glob("began*"))) < int(os.getenv("WORLD_SIZE", "1")):
        time.sleep(0.02)
    runpy.run_path(sys.argv[0], run_name="__main__")
