"""Submits, starts and supervises jobs, for `run` and `batch`."""
