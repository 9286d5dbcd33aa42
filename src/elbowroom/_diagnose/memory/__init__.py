"""What fills a job's GPU memory: the figures, what they show, and what to do about it."""
