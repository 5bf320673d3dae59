"""Sources that read real processes."""

import signal
from dataclasses import replace

from fr_agent.config import Settings
from fr_agent.daemon.node import Daemon
from fr_agent.store.process import Ending, Process
from tests.harness import script
from tests.support import wait_for


def test_the_spool_changes_a_process_only_under_the_lock(lab, monkeypatch):
    settings = Settings(socket=str(lab.path / "agent.sock"), state_dir=str(lab.state), gpu=False)
    daemon, unlocked = Daemon(replace(settings, metrics_address="", page_address="")), []

    def checked(self, name, value):
        if not daemon.jobs.lock.locked():
            unlocked.append(name)
        object.__setattr__(self, name, value)

    for kind in (Process, Ending):
        monkeypatch.setattr(kind, "__setattr__", checked)
    with daemon:
        (rank,) = lab.ranks(script("import signal; signal.pause()"), settings.socket, world=1)
        wait_for(lambda: any(process.pid for process in list(daemon.jobs.processes.values())))
        rank.send_signal(signal.SIGSTOP)
        wait_for(lambda: daemon.states and daemon.states[0].snapshot.ranks[0].status == "stopped")
        rank.kill()
        wait_for(lambda: daemon.states[0].snapshot.ended)
    assert unlocked == []
