"""Reads what users write: options, settings, job files and shell commands."""
