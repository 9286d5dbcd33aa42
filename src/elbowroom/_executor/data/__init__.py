"""Copies handles' data in, out and between devices, and checks how tasks use it."""
