"""Keeps the live jobs and their stored records."""
