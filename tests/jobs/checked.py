"""A JAX step in which one device's input is bad, and a collective spreads it."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy
from jax.experimental import checkify

from fr_agent.hook.jax import throw


def step(x):
    checkify.check(jnp.isfinite(x), "the local loss is bad")
    mean = jax.lax.pmean(x, "devices")
    checkify.check(jnp.isfinite(mean), "the mean is bad")
    return mean


if __name__ == "__main__":
    if "COORDINATOR" in os.environ:
        address = os.environ["COORDINATOR"]
        jax.distributed.initialize(
            address, 2, int(os.environ["PROCESS"]), coordinator_bind_address=address
        )
    inputs = [
        numpy.nan if device.id == jax.devices()[2].id else 1.0 for device in jax.local_devices()
    ]
    checked = jax.pmap(checkify.checkify(step), axis_name="devices")
    throw(checked(numpy.ones(len(inputs)))[0])
    print("the healthy step passed", file=sys.stderr)
    throw(checked(numpy.array(inputs))[0])
