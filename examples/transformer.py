"""A language model over bytes, with one layer of attention that stays within each document."""

from typing import Any

import jax
import jax.numpy as jnp
import model
import numpy as np

LENGTH = 128
WIDTH = 48


def init(rng: np.random.Generator) -> dict[str, Any]:
    def normal(scale: float, *shape: int) -> np.ndarray:
        return rng.normal(0, scale, shape).astype(np.float32)

    return {
        "tokens": normal(1, 256, WIDTH),
        "positions": normal(0.1, LENGTH, WIDTH),
        "attention": normal(WIDTH**-0.5, 3, WIDTH, WIDTH),
        "output": normal(0.01, WIDTH, 256),
    }


def losses(params: dict[str, Any], batch: dict[str, jax.Array]) -> jax.Array:
    """The loss at each place of each row, padding included."""
    segments = batch["inputs_segment_ids"]
    x = params["tokens"][batch["inputs"]] + params["positions"][batch["inputs_positions"]]
    query, key, value = jnp.einsum("btd,nde->nbte", x, params["attention"])[..., None, :]
    same_document = segments[:, None, :, None] == segments[:, None, None, :]
    attended = jax.nn.dot_product_attention(query, key, value, mask=same_document, is_causal=True)
    return model.cross_entropy((x + attended[:, :, 0]) @ params["output"], batch["targets"])
