"""The hook's descriptors are told from the job's."""

import os
import sys
import threading

from fr_agent.hook.native import libc
from fr_agent.hook.transport import descriptors
from tests.support import wait_for


def test_a_number_that_the_job_took_while_the_hook_was_opening_it_is_left_alone(tmp_path):
    (tmp_path / "source.py").write_text("ours")
    assert descriptors.read(f"{tmp_path}/source.py") == b"ours"
    results, interval = [], sys.getswitchinterval()

    def read():
        while not results or results[-1]:
            results.append(descriptors.read(f"{tmp_path}/source.py"))

    def take_it():
        """These calls keep the GIL, so the reader cannot go on between them."""
        return libc.fcntl(lowest, 1) >= 0 and libc.dup2(theirs.fileno(), lowest) == lowest

    with open(tmp_path / "theirs", "wb") as theirs:
        os.close(lowest := os.dup(theirs.fileno()))
        sys.setswitchinterval(10)
        try:
            (reader := threading.Thread(target=read)).start()
            wait_for(take_it)
            reader.join()
        finally:
            sys.setswitchinterval(interval)
        assert os.write(lowest, b"still open") and not os.close(lowest)
    assert (results[-1], (tmp_path / "theirs").read_bytes()) == (b"", b"still open")
