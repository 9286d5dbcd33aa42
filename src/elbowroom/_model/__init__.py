"""The data that packages pass to each other: job specs, readings, events and actions."""
