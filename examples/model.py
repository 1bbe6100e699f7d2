"""A two-layer network and an optimiser, so that the examples need no model library."""

import jax
import jax.numpy as jnp


def init(key, inputs, outputs, hidden=128):
    first, second = jax.random.split(key)
    return {
        "w1": jax.random.normal(first, (inputs, hidden)) * (2 / inputs) ** 0.5,
        "b1": jnp.zeros(hidden),
        "w2": jax.random.normal(second, (hidden, outputs)) * 0.01,
        "b2": jnp.zeros(outputs),
    }


def apply(params, x):
    return jax.nn.relu(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


def cross_entropy(logits, labels):
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1])).sum(-1)


def image_loss(params, batch):
    """The sum over the real examples of a batch."""
    losses = cross_entropy(apply(params, batch["image"] / 255), batch["label"])
    # Not a product with the mask, which would let a NaN from a padded row into the sum.
    return jnp.where(batch["mask"] > 0, losses, 0).sum()


def start(params):
    return {"params": params, "momentum": jax.tree.map(jnp.zeros_like, params)}


def update(state, grads, rate):
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, state["momentum"], grads)
    params = jax.tree.map(lambda p, m: p - rate * m, state["params"], momentum)
    return {"params": params, "momentum": momentum}
