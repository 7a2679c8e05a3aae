"""The contents of a model file, and their application to an image."""
