"""Chooses a log's fixes by its message, its program and its platform."""
