"""`elbowroom report`. `gather` does the I/O; `runs`, `saving` and `stack` compute; `page` lays out."""
