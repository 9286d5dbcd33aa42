"""The CUDA driver, NVML, the simulated GPU, and what is shared with the shim."""
