"""Adapters for CUDA, as PyTorch uses it."""
