"""The calls that jaxline and flax users already know."""
