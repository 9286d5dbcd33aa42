"""What goes inside a job: the shim and its Python helper."""
