"""A user's own functions. The stored pickles name this module, so it stays where it is."""

import jax.numpy as jnp


def gaussian(x, z):
    return jnp.exp(-jnp.sum((x - z) ** 2) / 4)


def psi(total):
    return jnp.log1p(total)


def phi(margin):
    return jnp.exp(-margin)


def no_state(params):
    return ()


def descend(gradient, state, params=None, **_):
    return -0.1 * gradient, state
