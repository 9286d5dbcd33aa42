"""What a program calls from inside: `guard`, `on_pressure`, `available`, `retry_on_oom`, and the adapters."""
