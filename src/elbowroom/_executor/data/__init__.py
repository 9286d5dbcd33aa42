"""Data handles, and moving their arrays between the device, host memory and disk."""
