"""`elbowroom batch`."""
