"""The napari plugin: the only part of the project that imports napari or Qt."""
