"""Functions on one batch: leaves, padding, sharding and collation.

Worker processes import these modules, so none of them imports jax, chex or absl.
"""
