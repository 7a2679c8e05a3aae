"""Both segmentation methods on NumPy arrays, in three steps: sample, fit and apply."""
