"""Utilities that are independent of segmentation: files, units, threads and text parsing."""
