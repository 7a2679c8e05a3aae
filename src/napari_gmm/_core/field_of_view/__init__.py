"""Finds the surround of a frame (padding, margins, rims and lettering), to exclude it from fits."""
