"""Run with `python -m benchmarks`. docs/speed.md gives the methods and the figures."""
