"""Adapters for torch.distributed and torchrun."""
