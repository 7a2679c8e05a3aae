"""Computes the per-pixel outputs of a tile from the fit of its frame."""
