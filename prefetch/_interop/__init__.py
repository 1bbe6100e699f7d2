"""Other libraries' arrays and habits. None of those libraries is imported here, nor is JAX."""
