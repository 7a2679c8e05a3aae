"""Runs and previews: background tasks, and their results on the main thread."""
