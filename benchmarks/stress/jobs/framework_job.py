"""One rank of a small CPU training job: `framework_job.py FRAMEWORK STALLED_RANK`, -1 for none."""

import importlib
import os
import queue
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

STEPS = 120
_STALL_AT = 20
_WIDTH = 16


def next_batch(step: int) -> Any:
    time.sleep(0.05)
    if step == _STALL_AT and dist.get_rank() == int(sys.argv[2]):
        queue.Queue[None]().get()
    return torch.randn(8, _WIDTH)


def layers() -> Any:
    return torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(3)))


def train(model: Any) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(next_batch(step)).square().mean().backward()
        optimizer.step()
    dist.destroy_process_group()


def ddp() -> None:
    dist.init_process_group("gloo")
    train(torch.nn.parallel.DistributedDataParallel(layers()))


def fsdp2() -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model, mesh = layers(), init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model:
        fully_shard(layer, mesh=mesh)
    train(fully_shard(model, mesh=mesh))


def pipelining() -> None:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    dist.init_process_group("gloo")
    rank, world, model = dist.get_rank(), dist.get_world_size(), layers()
    stage = PipelineStage(model, rank, world, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=torch.nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(STEPS):
        optimizer.zero_grad()
        batch = next_batch(step)
        schedule.step(*[batch] * (rank == 0), target=batch if rank == world - 1 else None)
        optimizer.step()
    dist.destroy_process_group()


def lightning() -> None:
    """Started as a plain script, which then starts the other ranks itself."""
    package = importlib.import_module("lightning")

    class Module(package.LightningModule):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.model = layers()

        def training_step(self, _batch: Any, step: int) -> Any:
            loss = self.model(next_batch(step)).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.01)

    trainer = package.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=STEPS,
        logger=False,
        enable_progress_bar=False,
        default_root_dir=os.environ["TMPDIR"],
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(range(2 * STEPS)))


def accelerate() -> None:
    accelerator = importlib.import_module("accelerate").Accelerator(cpu=True)
    model = layers()
    loader = torch.utils.data.DataLoader(range(accelerator.num_processes * STEPS))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for step, _ in enumerate(loader):
        optimizer.zero_grad()
        loss = model(next_batch(step)).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        accelerator.gather_for_metrics(loss.detach())
    accelerator.end_training()


if __name__ == "__main__":
    {run.__name__: run for run in (ddp, fsdp2, pipelining, lightning, accelerate)}[sys.argv[1]]()
