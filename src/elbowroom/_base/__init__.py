"""Errors, units and text that every other package uses."""
