"""Running one config, and writing its output folder."""
