"""Explains a failure from any program's log."""
