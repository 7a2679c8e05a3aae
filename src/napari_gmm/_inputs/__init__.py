"""Validates the arrays that a caller passes, and maps their axes to frames of (C, Z, Y, X)."""
