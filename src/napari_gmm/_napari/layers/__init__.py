"""Reads inputs from napari layers and files, and manages the output layers."""
