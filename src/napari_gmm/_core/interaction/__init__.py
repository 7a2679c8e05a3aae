"""Corrections by the user: relative levels, alternatives and scribbles."""
