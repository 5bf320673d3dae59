"""Follows persistent lateness across groups to its source."""

from collections import Counter

from fr_agent.diagnose import frames
from fr_agent.diagnose.lateness import MIN_OPERATIONS, Arrivals, Late, lateness, measure
from fr_agent.diagnose.standing import Job
from fr_agent.model import Evidence, Finding, History, Position, Rank
from fr_agent.text import sentence

_INHERITED = 0.6  # a rank that waits for this share of its lateness elsewhere only passes it on
_ENOUGH_SAMPLES = 8


def _in_transfers(rank: Rank) -> float:
    """A transfer's record may also span the work that it overlaps, which the stacks then show."""
    share = rank.p2p_wait_share or 0.0
    if share < 0.5 or len(rank.samples) < _ENOUGH_SAMPLES or (rank.last and rank.last.streamed):
        return share
    return share if any(map(frames.may_communicate, rank.samples)) else 0.0


def find(job: Job) -> tuple[list[Finding], dict[int, float]]:
    """The findings, and for each rank the rank-seconds of waiting that it causes per second."""
    histories: dict[str, dict[int, History]] = {}
    for number, rank in job.ranks.items():
        for key, progress in rank.progress.items():
            if len(progress.history.seqs) >= MIN_OPERATIONS:
                histories.setdefault(key, {})[number] = progress.history
    measured = (measure(job, key, h) for key, h in histories.items() if len(h) > 1)
    groups = [group for group in measured if group]
    waited: dict[int, float] = {}
    for group in groups:
        for number in group.totals:
            waited[number] = waited.get(number, 0.0) + group.waited(number)

    def elsewhere(group: Arrivals, number: int) -> float:
        return waited[number] - group.waited(number) + _in_transfers(job.ranks[number])

    caused = dict.fromkeys(waited, 0.0)
    sources: dict[int, list[Late]] = {}
    for group in groups:
        own = {}
        for number, total in group.totals.items():
            share = group.share(total - group.totals[group.earliest])
            if elsewhere(group, number) - elsewhere(group, group.earliest) < _INHERITED * share:
                own[number] = total
        late = {n: found for n in own if (found := lateness(job, group, n))}
        if 2 * len(late) <= len(group.totals):
            for number, found in late.items():
                sources.setdefault(number, []).append(found)
        last = list(late) or ([max(own, key=own.__getitem__)] if own else [])
        for number in last[:64]:
            waits = sum(max(own[number] - total, 0) for total in group.totals.values())
            caused[number] += group.share(waits) / len(last)
    sources = {n: late for n, late in sources.items() if not _is_a_later_stage(job, n, late)}
    # Waits on a stream that are not timed cannot be followed, and hide the source.
    untimed = [number for number in sources if _is_untimed(job.ranks[number], sources[number])]
    most = max((len(sources[number]) for number in untimed), default=0)
    leaders = [number for number in untimed if len(sources[number]) == most]
    doubtful = set(untimed) - set(leaders if len(leaders) == 1 else [])
    named = [n for n in sources if n not in doubtful and _sees_all_peers(job, n, sources[n])]
    named.sort(key=lambda number: -caused[number])
    # Ranks that are late for the same group share a finding.
    by_group: dict[str, list[int]] = {}
    for number in named:
        by_group.setdefault(max(sources[number], key=lambda late: late.share).group.key, []).append(
            number
        )
    findings = [
        _describe(job, numbers, sources[numbers[0]], sum(caused[n] for n in numbers))
        for numbers in list(by_group.values())[:16]
    ]
    return findings, caused


def _is_untimed(rank: Rank, late: list[Late]) -> bool:
    timed = all(rank.progress[each.group.key].history.device_timed for each in late)
    return rank.p2p_wait_share is None or bool(rank.last and rank.last.streamed and not timed)


def _is_a_later_stage(job: Job, number: int, late: list[Late]) -> bool:
    """A pipeline's stages end a step in turn, so one is late for any group that spans them."""
    rank = job.ranks[number]
    if not (rank.last and rank.last.streamed):
        return False
    stages = {
        member
        for key, progress in rank.progress.items()
        if progress.sent or progress.received
        for member in job.members(key)
    }
    return all(stages.intersection(each.group.totals) - {number} for each in late)


def _sees_all_peers(job: Job, number: int, late: list[Late]) -> bool:
    """Lateness may have come from a rank on another node, through a group that is not all here."""
    if len(job.ranks) == job.snapshot.world_size:
        return True
    theirs = {found.group.key for found in late}
    return all(
        all(member in job.ranks for member in job.members(key))
        for key, progress in job.ranks[number].progress.items()
        if key not in theirs
        and (len(progress.history.seqs) >= MIN_OPERATIONS or progress.sent or progress.received)
    )


def _usual_place(rank: Rank) -> str:
    places = Counter(
        frames.place(stack) for stack in rank.samples if stack and not frames.in_c10d(stack)
    )
    place, count = places.most_common(1)[0] if places else ("", 0)
    return place if count >= 2 and 2 * count >= places.total() else ""


def _describe(job: Job, numbers: list[int], found: list[Late], caused: float) -> Finding:
    """The details are those of the first, which costs the most."""
    rank, verb = job.ranks[numbers[0]], "is" if len(numbers) == 1 else "are"
    late = max(found, key=lambda each: each.share)
    group = late.group
    call = f"{group.signatures[late.at]} in {job.label(group.key)}"
    waiting = sorted(
        {n for each in found for n in each.group.totals if each.group.waited(n) >= each.share / 2}
    )
    cost, place = caused * group.seconds, _usual_place(rank)
    finding = Finding(
        kind="straggler",
        severity="warning",
        culprit_ranks=sorted(numbers),
        waiting_ranks=waiting,
        summary=f"{sentence(job.name(numbers))} {verb} persistently "
        f"{late.seconds * 1000:.0f} ms late for {call}, "
        f"which cost {cost:.1f} rank-seconds in {group.seconds:.1f} s."
        + f" Rank {rank.rank} is most often in {place}."
        * bool(place),
        advice="compare its data and its node's load with its peers'.",
        evidence=Evidence(
            Position(group.key, group.seqs[late.at], call),
            figures={
                "late_seconds": late.seconds,
                "rank_seconds": cost,
                "window_seconds": group.seconds,
                "late_since": late.since_ns / 1e9,
                "late_until": late.until_ns / 1e9,
            },
        ),
    )
    # Healthy GPUs under load hit their power cap too, so only what sets this one apart counts.
    peers = [gpu for number in waiting if (gpu := job.ranks[number].gpu)]
    throttled = [
        r
        for r in (rank.gpu.throttled if rank.gpu else ())
        if not any(r in gpu.throttled for gpu in peers)
    ]
    if throttled:
        finding.summary += f" Rank {rank.rank}'s GPU is throttled: {', '.join(throttled)}."
    # A rank that simply has more work computes at its cap while its peers wait.
    limit = rank.gpu and rank.gpu.power_limit_watts
    capped_lower = limit and any(limit < (gpu.power_limit_watts or 0) for gpu in peers)
    if set(throttled) - {"power cap"} or (throttled and capped_lower):
        finding.blame = "machine"
        finding.advice = f"check the cooling and power of {rank.host or 'its node'}, or drain it."
    return finding
