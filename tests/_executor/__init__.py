"""A regular package, or benchmarks/executor.py would be imported in its place."""
