"""The benchmarks: `python -m bench [names]`."""
