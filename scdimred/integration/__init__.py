"""Integrating samples: batch correction, and mapping new cells onto a reference."""
