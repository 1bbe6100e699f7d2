"""Functions on one batch: collation, padding, stacking and sharding.

Worker processes import these modules, so none of them imports jax, chex or absl.
"""
