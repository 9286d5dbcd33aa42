"""`retry_on_oom`, and the check that a failed attempt left its arguments unchanged."""
