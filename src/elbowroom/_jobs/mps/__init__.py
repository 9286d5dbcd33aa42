"""Runs jobs under NVIDIA's Multi-Process Service, for `batch --mps`."""
