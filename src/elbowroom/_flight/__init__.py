"""The files of each job's flight record."""
