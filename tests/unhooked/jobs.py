"""The fault jobs and the healthy ones, with their known culprits."""

from dataclasses import dataclass, field

from tests.harness import SCENARIOS
from tests.nccl.cases import CASES
from tests.nccl.cases.failures import SHORT_GOODBYE
from tests.nccl.trial import JOB


@dataclass(frozen=True)
class Job:
    name: str
    script: tuple  # with its arguments
    course: str  # "hangs", "fails", "slow" or "healthy"
    culprits: tuple = ()
    env: dict = field(default_factory=dict)
    python: str = ""  # by default the one that runs the tests
    ranks: int = 3
    launcher: tuple | None = ()  # more arguments for torchrun; None if it starts its own ranks
    marks_fault: bool = False  # it writes the file `fault` when its fault begins


def _scenario(name, course, culprit=None, how="", **more):
    culprits, env = () if culprit is None else (culprit,), {"HOW": how}
    return Job(f"{name}_{how}".rstrip("_"), (SCENARIOS, name), course, culprits, env, **more)


_HANG_ON_RANK_1 = """
stalls stalls_in_sight holds_gil is_stopped worker_hangs never_joins skips_new_group stage_stalls
stalls_beside_a_heartbeat traps_its_error hangs_in_a_handler prefetcher_dies hangs_in_destroy
barrier_in_cleanup
"""
_DEATHS = ("exit", "SIGSEGV", "SIGABRT", "SIGKILL", "SIGTERM")
GLOO = {
    job.name: job
    for job in (
        *(_scenario(name, "hangs", 1) for name in _HANG_ON_RANK_1.split()),
        *(_scenario(name, "hangs", 2) for name in ("pauses", "swaps_groups", "broadcasts_alone")),
        *(_scenario(name, "fails", 1) for name in ("raises_with_cause", "bad_shapes")),
        *(_scenario(name, "fails", 2) for name in ("spreads_nan", "sends_another_size")),
        *(_scenario("dies", "fails", 1, how) for how in _DEATHS),
        _scenario("fails_once", "fails", 1, launcher=("--max-restarts=1",)),
        _scenario("spawn_raises", "fails", 1, ranks=2, launcher=None),
        _scenario("spawn_never_joins", "hangs", 1, ranks=2, launcher=None),
        _scenario("straggles", "slow", 1),
        _scenario("lags_in_a_pair", "slow", 3, ranks=4),
        *(_scenario(n, "healthy") for n in ("runs_until_stopped", "works_alone", "looks_ill")),
    )
}


def _course(case):
    if not case.kinds:
        return "healthy"
    if case.severity == "warning":
        return "slow"
    return "hangs" if case.hangs or case.name.startswith("watchdog") else "fails"


def nccl(machine):
    """The NCCL cases, less those that differ from another only in the hook's settings or NVML's."""
    jobs = {}
    for case in CASES.values():
        if not case.sampled and not any(name.startswith("FR_AGENT_STREAM") for name in case.env):
            env = machine.env | SHORT_GOODBYE | case.env | {"NCCL_SOCKET_IFNAME": "lo"}
            script, marks = (JOB, case.name), bool(case.kinds)
            jobs[case.name] = Job(
                case.name,
                script,
                _course(case),
                case.culprits,
                env,
                machine.python,
                marks_fault=marks,
            )
    return jobs
