"""I/O without policy: the driver, processes, host memory, directories."""
