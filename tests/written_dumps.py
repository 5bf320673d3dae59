"""Records of a small job, to be written in PyTorch's format."""

from fr_agent.model import SETUP_RECORDER, Call, Frame, Group, Record

GLOO = Group("gloo", 0, "0", "default_pg", "0-3")
P2P = Group("p2p", 0, "0", "default_pg", "0-3")
NCCL = Group("nccl2", 0, "1", "pipeline", "1-3")
CUSTOM = Group("mylib", 0, "machine0", "machine0", "0-1")
SETUP = Group(SETUP_RECORDER, 0, "0", "default_pg", "0-3")
GROUPS = {group.key: group for group in (GLOO, P2P, NCCL, CUSTOM, SETUP)}

SIZES = {"input_sizes": ((8, 2),), "input_dtypes": ("Float",)}
OUTPUTS = {"output_sizes": ((8, 2),), "output_dtypes": ("Float",)}
ALL_REDUCE = Call("all_reduce", "gloo:all_reduce", **SIZES, **OUTPUTS)


def step(rank):
    """One step's calls: every recorder, with sends down a chain of ranks."""
    calls = [(GLOO, ALL_REDUCE)]
    for group, backend in (P2P, "gloo"), (NCCL, "nccl2"):
        if rank not in group.ranks:
            continue
        own = group.ranks.index(rank)
        if own > 0:
            name = f"{backend}:recv {own}<-{own - 1}"
            calls.append((group, Call("recv", name, "recv", peer=own - 1, **OUTPUTS)))
        if rank < 3:
            name = f"{backend}:send {own}->{own + 1}"
            calls.append((group, Call("send", name, "send", peer=own + 1, **SIZES)))
    if rank in NCCL.ranks:
        calls.append((NCCL, Call("coalesced", "nccl2:coalesced", "part")))
        calls.append((NCCL, Call("barrier", "nccl2:barrier")))
    if rank == 0:
        calls.append((P2P, Call("recv", "gloo:recv 0<-?", "recv", **OUTPUTS)))
    if rank in CUSTOM.ranks:
        for op in "reduce", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "my op: 2":
            calls.append((CUSTOM, Call(op, op, **SIZES)))
        calls.append((CUSTOM, Call("all_gather", "all_gather")))
    return calls


def records_of(calls):
    records = []
    for group, call in calls:
        earlier = [record for record in records if record.group == group.key]
        seq = sum(each.kind == "collective" for each in [call, *(r.call for r in earlier)])
        records.append(
            Record(
                id=len(earlier),
                epoch=0,
                group=group.key,
                seq=seq,
                call=call,
                state="retired" if group is GLOO else "completed",
                created_ns=1000 + len(records),
                streamed=group is NCCL,
                frames=(Frame("train", "train.py", 19),),
            )
        )
    return records
