"""The names of the inputs that accompany an image."""

# Intensities that are fixed to the camera, and therefore valid at any stage position.
CAMERA_FIELD_ROLES = ("flat_field", "dark_field")
AUXILIARY_ROLES = ("mask", "scribbles", *CAMERA_FIELD_ROLES)
