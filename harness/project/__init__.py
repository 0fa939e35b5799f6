"""The user's project: its settings, its implementations, its files and its commits."""
