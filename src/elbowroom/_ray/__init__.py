"""Ray: it brings membership and transport, and each node's own governor decides for its GPUs."""
