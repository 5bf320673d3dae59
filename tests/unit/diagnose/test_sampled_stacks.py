"""What stacks alone may decide, each fault beside its healthy lookalike."""

import pytest

from fr_agent.errors import AgentError
from fr_agent.model import File, Frame, Gpu, GpuEvent, Rank, Sampling, Snapshot, SystemCall, Thread
from fr_agent.sources.inspection import saved

LIBRARY = "/usr/lib/python3.11/"
TORCH = f"{LIBRARY}site-packages/torch/"
STEP = Frame("step", "train.py", 9)
REDUCE = Frame("all_reduce", f"{TORCH}distributed/distributed_c10d.py", 1), STEP
BROADCAST = Frame("broadcast", f"{TORCH}distributed/distributed_c10d.py", 2), STEP
BACKWARD = Frame("_engine_run_backward", f"{TORCH}autograd/graph.py", 3), STEP
QUEUE = Frame("wait", f"{LIBRARY}threading.py", 4), Frame("next_batch", "train.py", 5)
SLEEP = (Frame("until_ready", "train.py", 6, "time.sleep(1)"),)
ITEM = (Frame("step", "train.py", 7, "total += loss.item()"),)
PRINT = (Frame("step", "train.py", 8, "print(loss)"),)
STORE = (Frame("step", "train.py", 10, "store.wait(keys, timeout)"),)
LOCK = File("/data/cache.lock", 7)
SPINS = Gpu("GPU-1", busy=1.0, memory_busy=0.0)


def at(stack, *, cpu=False, advances=False, wakes=False, cuda=False, call=None, side=(), **facts):
    threads = Thread("main thread", stack, True, call), *(Thread("t", s) for s in side)
    return facts | {
        "threads": threads,
        "working": "it uses 100% of a core" * cpu,
        "exerting": cpu,
        "sampling": Sampling(3.0, advances, wakes, cuda),
    }


def snapshot(ranks, first=0, host="a", job="job", now=1000.0):
    made = {n: Rank(n, host, recording=False, **facts) for n, facts in enumerate(ranks, first)}
    return Snapshot(job, first + len(ranks), now, live=False, ranks=made, origin="stacks")


WAITS, SPIN = at(REDUCE), at(ITEM, cpu=True, cuda=True)
HIDDEN_SPIN = at(PRINT, cpu=True, cuda=True)
WANTS_LOCK = at(SLEEP, call=SystemCall("lock", LOCK))
LOST = Gpu("GPU-0", "lost", events=(GpuEvent("hardware", "Xid 79", 1000.0, 79),))
CASES = {
    "idle": ([at(QUEUE), WAITS, at(BACKWARD)], "outside_the_wait", [0], []),
    "two idle on one line": ([at(QUEUE)] * 2 + [WAITS] * 3, "outside_the_wait", [0, 1], []),
    "idle on two lines": ([at(QUEUE), at(SLEEP), *[WAITS] * 4], "outside_unproven", [], [0, 1]),
    "most are idle": ([at(SLEEP), at(SLEEP), WAITS], "outside_unproven", [], [0, 1]),
    "polls": ([at(SLEEP, wakes=True), WAITS, WAITS], "outside_the_wait", [0], []),
    "polls for the idle": (
        [at(SLEEP, wakes=True), at(QUEUE), *[WAITS] * 3],
        "outside_the_wait",
        [1],
        [],
    ),
    "polls beside GPUs": ([at(SLEEP, wakes=True), SPIN, SPIN], "outside_unproven", [], [0]),
    "short waits": ([at(SLEEP, advances=True), *[at(REDUCE, wakes=True)] * 2], None, [], []),
    "slow": ([at(SLEEP, wakes=True), *[at(REDUCE, wakes=True)] * 2], None, [], []),
    "the rest run ahead": (
        [at(SLEEP, wakes=True, cuda=True), *[at(SLEEP, advances=True, cuda=True)] * 2],
        "none_waits",
        [],
        [0],
    ),
    "saves": ([at(SLEEP, cpu=True), WAITS, WAITS], "others_work", [], [0]),
    "waits for the saver": (
        [at(SLEEP, cpu=True), at(SLEEP), *[WAITS] * 3],
        "outside_unproven",
        [],
        [0, 1],
    ),
    "serves": ([at(SLEEP), at(BROADCAST), at(BROADCAST)], "outside_unproven", [], [0]),
    "waits in the store": ([at(STORE), WAITS, WAITS], "outside_unproven", [], [0]),
    "waits on a socket": (
        [at(SLEEP, call=SystemCall("read", File("socket:[7]"))), WAITS, WAITS],
        "outside_unproven",
        [],
        [0],
    ),
    "waits in a thread": ([at(QUEUE, side=[REDUCE]), WAITS, WAITS], "outside_unproven", [], [0]),
    "unreadable": ([at(()), WAITS, WAITS], "outside_unproven", [], [0]),
    "spins elsewhere": ([at(QUEUE), HIDDEN_SPIN, HIDDEN_SPIN], "outside_the_wait", [0], []),
    "spins alone": ([HIDDEN_SPIN, SPIN, SPIN], "others_work", [], [0]),
    "evaluates": (
        [at(ITEM, cpu=True, cuda=True, advances=True), SPIN, SPIN],
        "others_work",
        [],
        [0],
    ),
    "all wait": ([SPIN, SPIN, at(REDUCE, cuda=True)], "all_wait", [], []),
    "one GPU idles": (
        [SPIN | {"gpu": Gpu("GPU-0", busy=0.0)}, *[SPIN | {"gpu": SPINS}] * 2],
        "all_wait",
        [],
        [0],
    ),
    "one GPU is lost": ([SPIN | {"gpu": LOST}, SPIN, SPIN], "hardware_fault", [0], []),
    "all idle": ([at(SLEEP)] * 3, "none_waits", [], []),
    "stopped in a wait": ([WAITS | {"status": "stopped"}, WAITS], "outside_the_wait", [0], []),
    "suspended": ([WAITS | {"status": "stopped"}] * 2, "none_waits", [], []),
    "lock across a wait": (
        [WAITS | {"locks": (LOCK,)}, WANTS_LOCK, WAITS],
        "lock_held_in_a_wait",
        [0],
        [],
    ),
    "lock of the idle": (
        [at(QUEUE, locks=(LOCK,)), WANTS_LOCK, WAITS],
        "outside_the_wait",
        [0],
        [],
    ),
    "lock of a builder": ([at(SLEEP, cpu=True, locks=(LOCK,)), WANTS_LOCK], "others_work", [], [0]),
}


@pytest.mark.parametrize(("ranks", "reason", "culprits", "suspects"), CASES.values(), ids=CASES)
def test_verdict(ranks, reason, culprits, suspects):
    findings = saved.diagnosed(snapshot(ranks)).report.findings
    got = [(f.reason, f.culprit_ranks, f.suspect_ranks, f.severity == "critical") for f in findings]
    assert got == [(reason, culprits, suspects, bool(culprits))] * bool(reason)


def test_files_of_another_inspection_are_set_aside(tmp_path):
    for part in (
        snapshot([WAITS, WAITS]),
        snapshot([at(QUEUE)], 2, "b"),
        snapshot([at(QUEUE)], 0, "yesterday", now=1.0),
        snapshot([at(QUEUE)], 0, "other", job="another", now=999.0),
    ):
        saved.save(tmp_path, saved.diagnosed(part))
    (tmp_path / f"cut{saved.SUFFIX}").write_bytes(b"\x1f\x8b")
    report = saved.read([tmp_path]).report
    assert [finding.culprit_ranks for finding in report.findings] == [[2]]
    assert sum(note.startswith("Not used") for note in report.notes) == 3
    saved.save(tmp_path, saved.diagnosed(snapshot([WAITS], 0, "c")))
    with pytest.raises(AgentError, match="both have rank 0"):
        saved.read([tmp_path])
