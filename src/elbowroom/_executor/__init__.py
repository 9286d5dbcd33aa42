"""The Executor and its data handles. `policy` decides, `engine` holds the lock, and threads do the work."""
