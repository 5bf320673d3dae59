"""Stacks read from faulthandler's text."""

from fr_agent.wire.stack_text import (
    worker_threads,
)


def test_a_dump_that_was_read_in_part_shows_no_main_thread():
    def thread(number, outermost):
        frames = f'  File "a.py", line 1 in f\n  File "{outermost}", line 2 in g\n'
        return f"Thread 0x{number:x} (most recent call first):\n{frames}\n"

    started, forked = "/lib/threading.py", '/popen_fork.py", line 3 in h\n  File "/threading.py'
    assert not worker_threads(1, thread(1, started) + thread(2, started))
    assert worker_threads(1, thread(1, started) + thread(2, forked))
    long = "".join(thread(number, "a" * 900) for number in range(90))
    assert worker_threads(1, long) and not worker_threads(1, long[:65536])
