"""Learns C and a scale for each feature, by descending the estimated leave-one-out loss.

Iris gets eight columns of noise, which end with small scales. No row is set aside for tuning.
The test rows only judge the result, since the tuned loss itself is optimistic.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_iris

import jaxmc

jax.config.update("jax_enable_x64", True)

x, y = load_iris(return_X_y=True)
noise = np.random.default_rng(0).normal(size=(len(x), 8))
x = np.column_stack([(x - x.mean(0)) / x.std(0), noise])
tested = np.arange(len(x)) % 3 == 0


def features(settings, rows):
    return jnp.column_stack([rows * jnp.exp(settings["log_scales"]), jnp.ones(len(rows))])


def make_problem(settings):
    C = jnp.exp(settings["log_C"])
    return jaxmc.make_problem(features(settings, x[~tested]), y[~tested], loss=jaxmc.MaxEnt(), C=C)


def held_out_loss(settings):
    return jaxmc.loo.estimated_loss(make_problem(settings))


optimizer = optax.adam(0.1)


@jax.jit
def step(settings, state):
    loss, gradient = jax.value_and_grad(held_out_loss)(settings)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(settings, updates), state, loss


def loss_on_test_rows(settings):
    params = jaxmc.solve(make_problem(settings)).params
    return jaxmc.losses.max_ent(features(settings, x[tested]) @ params, y[tested]).mean()


start = {"log_C": np.zeros(()), "log_scales": np.zeros(x.shape[1])}
settings, state, losses = start, optimizer.init(start), []
for _ in range(15):
    settings, state, loss = step(settings, state)
    losses.append(float(loss))

before, after = loss_on_test_rows(start), loss_on_test_rows(settings)
scales = np.exp(settings["log_scales"])
print(f"estimated leave-one-out loss: {losses[0]:.3f} before, {losses[-1]:.3f} after")
print(f"test loss: {before:.3f} before, {after:.3f} after")
print(f"C: {np.exp(settings['log_C']):.2f}")
print(f"median scale: {np.median(scales[:4]):.2f} for iris, {np.median(scales[4:]):.2f} for noise")
