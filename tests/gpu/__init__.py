"""Tests of the sampler on a real GPU. They skip without one."""
