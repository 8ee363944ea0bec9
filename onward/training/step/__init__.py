"""One training step: its state, its trace and how it runs."""
