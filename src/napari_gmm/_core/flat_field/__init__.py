"""Estimates one illumination image from samples of many frames."""
