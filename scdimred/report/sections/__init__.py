"""The content of the sections of the report. Each is rendered by the template of the same name."""
