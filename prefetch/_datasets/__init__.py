"""Datasets of arrays, their subsets, and tables.

Worker processes import these modules, so none of them imports jax, chex or absl.
"""
