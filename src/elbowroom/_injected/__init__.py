"""Code that the shim runs inside a job's own interpreter. It imports nothing of Elbowroom's."""
