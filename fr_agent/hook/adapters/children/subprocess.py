"""A Python that starts ranks through `subprocess`. Neither the signal nor the status changes."""

from __future__ import annotations

from fr_agent.hook.adapters.children import exit_notes
from fr_agent.hook.core.adapter import Adapter

adapter = Adapter(
    __name__,
    "Notes how a rank that this process started has ended, and whether it was told to",
    ran_on="Python 3.10 to 3.13",
)
adapter.observe(
    "subprocess",
    "Popen._handle_exitstatus",
    "Notes the exit status",
    exit_notes.if_running,
    exit_notes.note_end,
)
adapter.observe("subprocess", "Popen.send_signal", "Notes the signal", exit_notes.stopping)
