"""Answers the requests of the protocol."""
