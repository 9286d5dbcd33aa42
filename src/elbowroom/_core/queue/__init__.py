"""Decides which queued jobs start, and on which GPUs."""
