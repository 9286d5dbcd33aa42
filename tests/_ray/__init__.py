"""A package, so that benchmarks/cluster.py cannot be taken for it."""
