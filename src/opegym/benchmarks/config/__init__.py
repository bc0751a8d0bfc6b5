"""The study format: its keys, its sweeps, and the things that it names."""
