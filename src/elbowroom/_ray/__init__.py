"""Runs batches and tasks on Ray. Ray lists nodes and carries messages; each node's governor admits jobs."""
