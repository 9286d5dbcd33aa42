"""The Hydra launcher. `hydra_plugins.elbowroom_launcher` is the name by which Hydra finds it."""
