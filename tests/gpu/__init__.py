"""Tests on a real GPU with real NCCL. They skip without one."""
