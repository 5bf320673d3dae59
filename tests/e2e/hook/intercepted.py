"""Checks the interceptor against PyTorch's own methods, in a Gloo group of one rank."""

import copy
import gc
import inspect
import pickle
import re
import weakref
from unittest import mock

import torch
import torch._dynamo
import torch.distributed as dist
from torch.distributed import ProcessGroup

from fr_agent.hook.adapters.pytorch import interceptor
from fr_agent.hook.core.guard import Contained
from tests.jobs.listening import listen

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
group, tensors, heard = dist.group.WORLD, [torch.ones(1)], []


def patched(**options):
    with mock.patch.object(ProcessGroup, "allreduce", **options) as method:
        group.allreduce(tensors)
    return method.call_count, len(method.call_args.args), group.allreduce(tensors).wait()


def put_back():
    original = vars(ProcessGroup)["allreduce"]
    ProcessGroup.allreduce = lambda *arguments: original(*arguments)
    group.allreduce(tensors).wait()
    ProcessGroup.allreduce = original
    return group.allreduce(tensors).wait()


def subclassed():
    class Own(ProcessGroup):
        reduce_again = ProcessGroup.allreduce

        def barrier(self, *_):
            return "own"

    own = Own(0, 1)
    return own.barrier(), own.reduce_again.__name__, inspect.isbuiltin(own.allreduce.__func__)


def frames_of_an_error():
    try:
        group.allreduce("no tensor")
    except TypeError:
        return [frame.function for frame in inspect.trace()]


def compiled():
    def step(x):
        dist.all_reduce(x)
        return x + 1

    torch._dynamo.reset()
    return torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1))


LOOKS = [
    repr,
    callable,
    dir,
    copy.copy,
    copy.deepcopy,
    pickle.dumps,
    inspect.signature,
    inspect.getdoc,
    inspect.ismethod,
    inspect.isroutine,
    inspect.isfunction,
    inspect.iscoroutinefunction,
    lambda it: (it.__name__, it.__qualname__, it.__module__, it.__class__),
    lambda it: hasattr(it.__func__, "__call__"),  # noqa: B004
    lambda it: it.__self__ is group,
    lambda it: weakref.WeakMethod(it)() == it,
    lambda it: callable(mock.create_autospec(it)),
]
USES = [
    patched,
    lambda: patched(autospec=True),
    put_back,
    subclassed,
    lambda: group.allreduce == group.allreduce,
    lambda: mock.create_autospec(ProcessGroup, instance=True).allreduce(tensors) is not None,
    lambda: mock.create_autospec(group).allreduce(tensors) is not None,
    lambda: vars(ProcessGroup)["allreduce"](group, tensors).wait(),
    frames_of_an_error,
    compiled,
]


def outcome(function, *arguments):
    try:
        text = repr(function(*arguments))
    except Exception as error:
        text = f"{type(error).__name__}"
    return re.sub(r"0x[0-9a-f]+", "", text)


def looks():
    methods = vars(ProcessGroup)["allreduce"], ProcessGroup.allreduce, group.allreduce
    return [outcome(look, method) for method in methods for look in LOOKS]


def hear(name):
    return lambda: heard.append(name)


uses = list(map(outcome, USES))
assert not [use for use in uses if use.endswith("Error")], uses
before = looks() + uses
first = listen(group, hear)
after = looks()
assert hasattr(group, "barrier")
assert heard == [], heard
after += map(outcome, USES)
assert before == after, [pair for pair in zip(before, after, strict=True) if pair[0] != pair[1]]

# Each call is heard once, also through a kept method, and beside a listener that fails.
heard.clear()
kept = group.allreduce
failing = listen(group, lambda name: lambda: 1 / 0)
listen(group, lambda name: hear("second") if name == "barrier" else None)
for _ in range(3):
    kept(tensors).wait()
dist.barrier()
assert (heard, Contained.failures) == (["allreduce"] * 3 + ["barrier", "second"], 4), heard
first.turn_off()
kept(tensors).wait()
assert len(heard) == 5
assert failing.state()[0] == "degraded"

# A subscription does not keep its group alive.
other = dist.new_group([0])
listen(other, hear)
dist.barrier(other)
dist.destroy_process_group(other)
other = weakref.ref(other)
gc.collect()
assert other() is None
assert list(interceptor._watched) == [id(group)]
dist.destroy_process_group()
