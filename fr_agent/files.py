"""Opens the files that people give us, and those that we write for them."""

import os
from pathlib import Path
from typing import BinaryIO

PRIVATE_MODE = 0o640


def create_private(path: Path) -> BinaryIO:
    """For a file that may hold backtraces. One that exists is emptied, and keeps its mode."""
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, PRIVATE_MODE))
