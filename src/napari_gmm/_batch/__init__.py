"""Segments files and directories, and records what each run wrote."""
