"""The code that runs inside a worker process. None of it imports JAX."""
