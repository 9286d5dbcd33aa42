"""`elbowroom demo`: the same jobs, without Elbowroom and with it."""
