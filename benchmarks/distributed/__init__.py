"""Timings of training on several ranks: `python -m benchmarks.distributed`."""
