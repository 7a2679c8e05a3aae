"""Object labeling and the measurement tables of a result."""
