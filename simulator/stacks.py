"""The main thread's Python stack for each thing that a simulated rank does, innermost first."""

from fr_agent.model import Frame
from simulator.engine import Doing

_PYTHON = "/usr/lib/python3.11"
_TORCH = f"{_PYTHON}/site-packages/torch"
_LOADER = f"{_TORCH}/utils/data/dataloader.py"
_JOB = "/job/train.py"


def _in_step(line: int, source: str, *inner: Frame) -> tuple[Frame, ...]:
    return (
        *inner,
        Frame("step", _JOB, line, source),
        Frame("train", _JOB, 90, "step(model, batches)"),
        Frame("<module>", _JOB, 120, "train()"),
    )


def _in_forward(inner: Frame) -> tuple[Frame, ...]:
    module = f"{_TORCH}/nn/modules/module.py"
    call = Frame("_call_impl", module, 1790, "return forward_call(*args, **kwargs)")
    layer = Frame("forward", "/job/model.py", 31, "x = self.projection(x)")
    return _in_step(52, "loss = model(batch)", inner, call, layer, call)


_LINEAR = Frame(
    "forward", f"{_TORCH}/nn/modules/linear.py", 134, "return F.linear(input, self.weight)"
)

STACKS: dict[Doing, tuple[Frame, ...]] = {
    "item": _in_step(60, "losses.append(loss.item())"),
    "synchronize": _in_step(
        61,
        "torch.cuda.synchronize()",
        Frame("synchronize", f"{_TORCH}/cuda/__init__.py", 1108, "torch._C._cuda_synchronize()"),
    ),
    # With its launch queue full, a rank blocks in whichever kernel comes next.
    "launch": _in_forward(_LINEAR),
    "compute": _in_forward(_LINEAR),
    "call": _in_step(
        55,
        "dist.all_reduce(gradients, group=group)",
        Frame("all_reduce", f"{_TORCH}/distributed/distributed_c10d.py", 3075, "work.wait()"),
        Frame("wrapper", f"{_TORCH}/distributed/c10d_logger.py", 83, "return func(*args)"),
    ),
    "wait": _in_step(57, "work.wait()"),
    "save": _in_step(
        70,
        "torch.save(model.state_dict(), path)",
        Frame("_save", f"{_TORCH}/serialization.py", 1290, "zip_file.write_record(name, storage)"),
        Frame("save", f"{_TORCH}/serialization.py", 977, "_save("),
    ),
    "sleep": _in_step(48, "fetch_shard(index)", Frame("fetch_shard", _JOB, 20, "time.sleep(3600)")),
    "loader": _in_step(
        50,
        "batch = next(batches)",
        Frame("select", f"{_PYTHON}/selectors.py", 415, "ready = self._selector.poll(timeout)"),
        Frame("wait", f"{_PYTHON}/multiprocessing/connection.py", 947, "selector.select(timeout)"),
        Frame(
            "_poll", f"{_PYTHON}/multiprocessing/connection.py", 440, "r = wait([self], timeout)"
        ),
        Frame("poll", f"{_PYTHON}/multiprocessing/connection.py", 257, "self._poll(timeout)"),
        Frame("get", f"{_PYTHON}/multiprocessing/queues.py", 113, "if not self._poll(timeout):"),
        Frame("_try_get_data", _LOADER, 1310, "data = self._data_queue.get(timeout=timeout)"),
        Frame("_next_data", _LOADER, 1524, "idx, data = self._get_data()"),
        Frame("__next__", _LOADER, 741, "data = self._next_data()"),
    ),
    "exit": (Frame("_shutdown", f"{_PYTHON}/threading.py", 1590, "lock.acquire()"),),
}
