"""Benchmarks of acjax against the alternatives. Run `python -m benchmarks`."""
