"""The `@step` decorator: declarations, rollback on failure, and retiring outdated results."""
