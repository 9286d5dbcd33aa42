"""How commands talk to the governor, and start one."""
