"""The HTML page. `gather` does the I/O; `runs`, `saving` and `stack` reckon; `page` lays out."""
