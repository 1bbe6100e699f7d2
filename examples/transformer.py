"""A small language model, with one layer of attention that stays within each document."""

import jax
from flax import nnx

WIDTH = 16


class Transformer(nnx.Module):
    def __init__(self, vocabulary: int, length: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(vocabulary, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(length, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)

    def __call__(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array) -> jax.Array:
        """The logits of the next token, at each place of each row."""
        x = self.tokens(tokens) + self.positions(positions)
        same_document = segments[:, None, :, None] == segments[:, None, None, :]
        mask = nnx.combine_masks(same_document, nnx.make_causal_mask(tokens))
        return self.tokens.attend(x + self.attention(x, mask=mask))
