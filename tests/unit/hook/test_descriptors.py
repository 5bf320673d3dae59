"""The hook's descriptors are told from the job's."""

import os

from fr_agent.hook import descriptors


def test_a_number_that_the_job_took_while_the_hook_was_opening_it_is_left_alone(
    tmp_path, monkeypatch
):
    (tmp_path / "source.py").write_text("ours")
    assert descriptors.read(f"{tmp_path}/source.py") == b"ours"
    with open(tmp_path / "theirs", "wb+") as theirs:
        monkeypatch.setattr(os, "open", lambda *_: theirs.fileno())
        assert descriptors.read(f"{tmp_path}/source.py") == b""
        assert theirs.write(b"still open") and not theirs.flush()
