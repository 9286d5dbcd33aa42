"""The CUDA driver, NVML, the simulated GPU, and the page that is shared with the shim."""
