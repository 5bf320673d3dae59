"""The simulator's dumps, checked with PyTorch's own analyser."""

import subprocess
import sys
from pathlib import Path

from simulator import large


def test_torchfrtrace_finds_the_culprit_of_a_large_job(tmp_path):
    job = large(32, 200)
    job.write(tmp_path)
    command = [Path(sys.executable).with_name("torchfrtrace"), tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert f"missing ranks: {{{job.culprit}}}" in result.stderr
