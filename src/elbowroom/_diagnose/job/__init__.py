"""Explains a job's failure from its flight record."""
