"""One rank of a seeded Gloo training job, which prints a digest of every loss and its weights."""

import argparse
import hashlib
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True, help="at most this many")
    parser.add_argument("--pause", type=float, default=0.0, help="seconds of sleep in each step")
    parser.add_argument("--while-exists", type=Path, help="made at the start; remove it to stop")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    rank, flag = dist.get_rank(), options.while_exists
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 64), torch.nn.Dropout(0.1), torch.nn.Tanh(), torch.nn.Linear(64, 1)
    model = torch.nn.Sequential(*layers)
    torch.manual_seed(1 + rank)
    if flag and rank == 0:
        flag.touch()
    digest, steps, longest = hashlib.sha256(), 0, 0.0
    going = torch.ones(1)
    while steps < options.steps and going.item():
        began = time.monotonic()
        batch = torch.randn(16, 32)
        loss = (model(batch) - batch.sum(1, keepdim=True).sin()).square().mean()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        # By hand, since DDP and torch.optim each import seconds' worth of the compiler.
        for weights, gradient in zip(model.parameters(), gradients, strict=True):
            dist.all_reduce(gradient)
            weights.data -= 0.01 * gradient
        digest.update(loss.detach().numpy().tobytes())
        going.fill_(flag is None or flag.exists())
        dist.broadcast(going, 0)
        time.sleep(options.pause)
        steps, longest = steps + 1, max(longest, time.monotonic() - began)
    for weights in model.parameters():
        digest.update(weights.detach().numpy().tobytes())
    result = {"rank": rank, "steps": steps, "digest": digest.hexdigest(), "longest": longest}
    os.write(1, f"{json.dumps(result)}\n".encode())  # one write, as the ranks share a file
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
