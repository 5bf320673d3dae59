"""What the native library asks of the loader in a job's image."""

import subprocess

from fr_agent.hook import native
from tests.support import program


def test_it_takes_none_of_the_loaders_reserve_for_thread_local_data():
    """libgomp needs that reserve on AArch64 before glibc 2.32, and is loaded later."""
    listing = [program("readelf"), "--program-headers", "--wide", native.PATH]
    segments = subprocess.check_output(listing, text=True).split()
    assert "LOAD" in segments and "TLS" not in segments
