"""The operating system, without policy: processes, host memory, cgroups and folders."""
