"""Joins NVML to the records: what a rank's stream is doing, and faults of its GPU."""

from fr_agent.diagnose.standing import Job
from fr_agent.model import Finding, GpuEvent, Rank, StreamState
from fr_agent.text import count, sentence

# None of these has been calibrated on hardware.
TRANSFER_BYTES_PER_SECOND = 250e6
BUSY_SHARE = 0.1
SPIN_BUSY_SHARE = 0.8
SPIN_MEMORY_SHARE = 0.03
SPIN_POWER_SHARE = 0.5

_CLEANUP_XID = 45  # follows any kill or other fault
_RELEVANT_SECONDS = 60.0  # before the rank's last progress
_SURVIVED_SECONDS = 2.0  # of progress after a fault, which run-ahead alone does not explain
_FAULTS_TOLD = 4


def stream_state(rank: Rank) -> StreamState:
    gpu = rank.gpu
    if gpu is not None and gpu.status == "lost":
        return "lost"
    if gpu is None or gpu.status != "ok" or gpu.busy is None:
        return "unknown"
    traffic = (gpu.nvlink_bytes_per_second or 0) + (gpu.pcie_bytes_per_second or 0)
    if rank.pending and traffic >= TRANSFER_BYTES_PER_SECOND:
        return "transferring"
    if gpu.busy < BUSY_SHARE:
        return "idle"
    # A hung kernel is 100% busy too, but touches little memory and draws little power.
    power = (
        gpu.power_watts / gpu.power_limit_watts
        if gpu.power_watts and gpu.power_limit_watts
        else None
    )
    if (gpu.memory_busy or 0) > SPIN_MEMORY_SHARE or (power or 0) > SPIN_POWER_SHARE:
        return "computing"
    known = gpu.memory_busy is not None or power is not None
    return "spinning" if known and gpu.busy >= SPIN_BUSY_SHARE else "unknown"


def _event(job: Job, rank: Rank, category: str) -> GpuEvent | None:
    until = rank.exit.at if rank.exit else job.snapshot.taken_at
    since = max(job.snapshot.started_at, until - rank.still_seconds - _RELEVANT_SECONDS)
    for event in rank.gpu.events if rank.gpu else ():
        if (
            event.category == category
            and event.xid != _CLEANUP_XID
            and since <= event.at <= until + 2
        ):
            return event
    lost = category == "hardware" and rank.gpu is not None and rank.gpu.status == "lost"
    return GpuEvent("hardware", "the GPU is lost", until) if lost else None


def _fault(job: Job, events: dict[int, GpuEvent], hardware: bool) -> Finding:
    """The earliest leads: a GPU that fails gives its NVLink peers errors of their own."""
    ranks = [job.ranks[number] for number in sorted(events, key=lambda n: (events[n].at, n))]
    told = [
        f"{job.name([rank.rank])} has a fault on {rank.gpu.uuid}: {events[rank.rank].text}"
        for rank in ranks[:_FAULTS_TOLD]
        if rank.gpu
    ]
    told += [f"{count(len(ranks) - _FAULTS_TOLD, 'more GPU')} too"] * (len(ranks) > _FAULTS_TOLD)
    hosts = list(dict.fromkeys(rank.host or "this node" for rank in ranks))
    check = f" Then check {', '.join(hosts[1:_FAULTS_TOLD])}." * (len(hosts) > 1)
    return Finding(
        kind="gpu_fault",
        severity="critical" if hardware else "warning",
        culprit_ranks=sorted(events),
        waiting_ranks=[],
        summary=f"{sentence('; '.join(told))}.",
        advice=f"drain {hosts[0]}, and restart the job without it.{check}"
        if hardware
        else "a kernel misbehaved. Run with CUDA_LAUNCH_BLOCKING=1 to find its line.",
        blame="machine" if hardware else "code",
    )


def _survived(job: Job, rank: Rank, event: GpuEvent) -> bool:
    until = rank.exit.at if rank.exit else job.snapshot.taken_at
    return rank.stream != "lost" and until - rank.still_seconds > event.at + _SURVIVED_SECONDS


def _absorb(job: Job, broken: dict[int, GpuEvent], findings: list[Finding]) -> list[Finding]:
    fault, kept = _fault(job, broken, hardware=True), []
    # A rank that worked on after its fault may have met something else since.
    survived = all(_survived(job, job.ranks[number], event) for number, event in broken.items())
    lost = any(job.ranks[number].stream == "lost" for number in broken)
    for finding in findings:
        critical = finding.severity == "critical"
        # Peers of a broken GPU get CUDA and NCCL errors of their own.
        unclear = finding.blame != "code" and finding.kind in ("exception", "rank_died")
        related = set(finding.culprit_ranks) <= broken.keys() or unclear
        if not related or (survived and (finding.blame == "code" or not critical)):
            kept.append(finding)
            continue
        fault.waiting_ranks = sorted({*fault.waiting_ranks, *finding.waiting_ranks} - broken.keys())
        fault.evidence.waits += finding.evidence.waits
        fault.evidence.position = fault.evidence.position or finding.evidence.position
        if critical or lost:  # a wait for a working rank is no ground to end the job
            blocked = (fault.evidence.blocked_seconds, finding.evidence.blocked_seconds)
            fault.evidence.blocked_seconds = max(blocked)
    return [fault, *kept]


def apply(job: Job, findings: list[Finding]) -> list[Finding]:
    """The findings, with a GPU's fault in place of whatever it caused."""
    ranks = [rank for rank in job.ranks.values() if rank.gpu]
    broken = {rank.rank: event for rank in ranks if (event := _event(job, rank, "hardware"))}
    misused = {rank.rank: event for rank in ranks if (event := _event(job, rank, "application"))}
    misused = {number: event for number, event in misused.items() if number not in broken}
    kept = _absorb(job, broken, findings) if broken else findings
    for finding in kept:
        stuck = finding.kind == "stuck_collective"
        named = [n for n in finding.culprit_ranks or finding.waiting_ranks * stuck if n in misused]
        if named:
            whose = f"The GPU of {job.name(named[:1])}" if stuck else "Its GPU"
            finding.summary += f" {whose} reported {misused[named[0]].text}."
            finding.blame, finding.advice = "code", _fault(job, misused, hardware=False).advice
            finding.suspect_ranks = named if stuck else finding.suspect_ranks
            misused = {number: event for number, event in misused.items() if number not in named}
    return kept + ([_fault(job, misused, hardware=False)] if misused else [])
