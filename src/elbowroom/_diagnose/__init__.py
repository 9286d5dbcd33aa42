"""Says why a program failed: `log` from its output and the `patterns`, and `job` from its flight record."""
