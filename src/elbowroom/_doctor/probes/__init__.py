"""What runs in the probe processes. Each `probe` yields facts as it learns them, the risky ones last."""
