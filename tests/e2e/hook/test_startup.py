"""How the hook starts, and which process it takes for a rank."""

import subprocess
import sys
import threading

import psutil

from fr_agent.hook.core import usage
from fr_agent.launch import HOOK_PATH
from tests.harness import SCENARIOS, script
from tests.support import wait_for


def test_a_users_sitecustomize_still_runs_and_a_non_rank_stays_light(lab):
    (lab.path / "sitecustomize.py").write_text("mine = True\n")
    code = """
import sitecustomize, sys, os
print(sitecustomize.mine, len(os.listdir("/proc/self/task")), [p for p in sys.path if "hook" in p])
heavy = {"ctypes", "threading", "socket", "typing", "grpc", "fr_agent.hook.core.guard"}
print(sorted(heavy & set(sys.modules)))
"""
    output = lab.run(script(code), {"PYTHONPATH": str(lab.path)}).output
    assert output.partition("fr-agent: ")[0] == "True 1 []\n[]\n"


def test_a_wrapper_script_gives_way_to_the_real_rank(lab):
    server = lab.serve()
    wrapper = f"import subprocess, sys; subprocess.run([sys.executable, {SCENARIOS!r}, 'stalls'])"
    wrappers = lab.ranks(script(wrapper), server.socket)
    assert "fetch_forever" in server.critical()["summary"]
    ((snapshot, _),) = server.jobs()
    assert {rank.pid for rank in snapshot.ranks.values()}.isdisjoint(w.pid for w in wrappers)


def test_install_works_after_the_group_was_made(lab):
    server = lab.serve()
    code = f"""
import threading, torch, torch.distributed as dist
dist.init_process_group("gloo")
import fr_agent.hook
fr_agent.hook.install({str(server.socket)!r})
dist.get_rank() and threading.Event().wait()
dist.all_reduce(torch.ones(1))
"""
    lab.ranks(script(code), None)
    assert server.critical()["culprit_ranks"] == [1]


def test_install_works_on_another_thread(lab):
    server = lab.serve()
    code = f"""
import threading, fr_agent.hook
threading.Thread(target=fr_agent.hook.install, args=[{str(server.socket)!r}]).start()
threading.Event().wait()
"""
    (rank,) = lab.ranks(script(code), None, world=1)
    wait_for(lambda: any(r.pid == rank.pid for job, _ in server.jobs() for r in job.ranks.values()))


def test_a_recorder_that_is_switched_off_is_reported(lab):
    server = lab.serve()
    lab.ranks(
        [sys.executable, SCENARIOS, "stalls"], server.socket, env={"TORCH_FR_BUFFER_SIZE": "0"}
    )
    wait_for(
        lambda: [r.recording for s, _ in server.jobs() for r in s.ranks.values()] == [False] * 2
    )


def test_something_else_on_the_socket_does_no_harm(lab):
    listener = f"""
import socket
server = socket.create_server({str(lab.path / "s")!r}, family=socket.AF_UNIX)
for _ in range(2):
    server.accept()[0].sendall(b"HTTP/1.1 400 Bad Request\\r\\n" * 1000)
open({str(lab.path / "done")!r}, "w")
"""
    lab.start(script(listener))
    code = f"""
import os, signal, time
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
while not os.path.exists({str(lab.path / "done")!r}): time.sleep(0.02)
"""
    (rank,) = lab.ranks(script(code), lab.path / "s", world=1)
    assert (rank.wait(60), rank.output) == (0, "")


def test_a_process_started_by_a_childs_thread_is_a_descendant(lab):
    code = """
import subprocess, threading
threading.Thread(target=subprocess.run, args=(["sleep", "600"],)).start()
"""
    child = psutil.Process(lab.start(script(code)).pid)
    (grandchild,) = wait_for(child.children)
    assert grandchild.pid in usage.descendants([threading.get_native_id()])


def test_an_old_python_ignores_the_hook():
    code = f"""
import sys
sys.hexversion = 0x030900F0
sys.path.insert(0, {str(HOOK_PATH)!r})
import sitecustomize
print("fr_agent" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-S", "-c", code],
        env={"FR_AGENT_SOCKET": "x"},
        capture_output=True,
        text=True,
    )
    assert (done.stdout, done.stderr) == ("False\n", "")
