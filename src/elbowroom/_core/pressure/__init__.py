"""Decides what happens when running jobs want more memory than there is."""
