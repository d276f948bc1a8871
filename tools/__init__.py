"""Benchmarks, accuracy sweeps and fitting. Run each from the repository root: python -m tools.NAME."""
