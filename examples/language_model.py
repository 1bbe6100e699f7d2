"""Trains a tiny byte-level language model on two sources of text, mixed, packed and on a mesh.

The text is Python's own: the docstrings of its library, and the pages behind `help()`.
"""

import importlib
import inspect
import pydoc_data.topics

import jax
import jax.numpy as jnp
import model
import numpy as np
from absl import app, flags

import prefetch

STEPS = flags.DEFINE_integer("steps", 300, "Training steps.")

LENGTH, WIDTH = 128, 48
MODULES = ["argparse", "asyncio", "collections", "decimal", "logging", "os", "random", "statistics"]


def docstrings():
    for name in MODULES:
        for _, member in inspect.getmembers(importlib.import_module(name), callable):
            yield inspect.getdoc(member) or ""


def help_pages():
    return pydoc_data.topics.topics.values()


def corpus(texts):
    def paragraphs():
        for text in texts():
            yield from (" ".join(paragraph.split()) for paragraph in text.split("\n\n"))

    def tokenize(paragraph):
        tokens = np.frombuffer(paragraph.encode()[: LENGTH + 1], np.uint8)
        return {"inputs": tokens[:-1], "targets": tokens[1:]}

    return prefetch.Pipeline(paragraphs).map(tokenize).shuffle(1000).repeat()


def init(key):
    keys = jax.random.split(key, 4)
    return {
        "tokens": jax.random.normal(keys[0], (256, WIDTH)),
        "positions": jax.random.normal(keys[1], (LENGTH, WIDTH)) * 0.1,
        "attention": jax.random.normal(keys[2], (3, WIDTH, WIDTH)) / WIDTH**0.5,
        "head": model.init(keys[3], WIDTH, 256),
    }


def loss(params, batch):
    segments = batch["inputs_segment_ids"]
    x = params["tokens"][batch["inputs"]] + params["positions"][batch["inputs_positions"]]
    query, key, value = jnp.einsum("btd,nde->nbte", x, params["attention"])[..., None, :]
    same_example = segments[:, None, :, None] == segments[:, None, None, :]
    x += jax.nn.dot_product_attention(query, key, value, mask=same_example, is_causal=True)[:, :, 0]
    losses = model.cross_entropy(model.apply(params["head"], x), batch["targets"])
    return losses.mean(where=segments > 0)


@jax.jit
def train_step(state, batch):
    value, grads = jax.value_and_grad(loss)(state["params"], batch)
    return model.update(state, grads, 0.1), value, (batch["inputs_segment_ids"] > 0).mean()


def main(_):
    jax.config.update("jax_num_cpu_devices", 4)
    mixed = prefetch.Pipeline.mix([corpus(docstrings), corpus(help_pages)], weights=[1, 3])
    batches = mixed.pack(LENGTH).batch(4 * jax.device_count()).take(STEPS.value)
    history = []
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("data",))):
        state = model.start(init(jax.random.key(0)))
        for batch in batches.prefetch_to_device(sharding=jax.P("data")):
            state, value, fill = train_step(state, batch)
            history.append((float(value), float(fill)))
    losses, fills = np.transpose(history)
    print(f"Loss {losses[0]:.2f} at first and {losses[-10:].mean():.2f} at last, per byte.")
    print(f"{fills.mean():.1%} of the slots held text.")


if __name__ == "__main__":
    app.run(main)
