"""Loading and checking a config, before any step runs."""
