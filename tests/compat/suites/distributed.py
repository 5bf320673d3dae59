"""PyTorch's DistributedTest on Gloo, with its ranks forked from one import of torch."""

import multiprocessing
import os

os.environ.update(BACKEND="gloo", WORLD_SIZE="3")

# DDP, the optimizers and assertEqual import these late, which every rank would repeat.
import torch._dynamo
import torch.distributed.tensor  # noqa: F401
from torch.testing._internal.distributed import distributed_test


class Gloo(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)
