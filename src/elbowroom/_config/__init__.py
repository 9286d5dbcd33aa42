"""What people write: sizes, options, settings, job files and command lines."""
