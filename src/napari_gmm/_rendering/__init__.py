"""RGB images of results, rendered with Pillow so that they need no display."""
