"""Reduces the pixels of a frame to a bounded sample that is the same for any tiling."""
