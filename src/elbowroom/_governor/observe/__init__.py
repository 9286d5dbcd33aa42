"""Reads the machine for the core."""
