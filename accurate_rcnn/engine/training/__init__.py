"""The trainer's step, hooks and state."""
