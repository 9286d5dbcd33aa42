"""Tells what a shell command does, without running it."""
