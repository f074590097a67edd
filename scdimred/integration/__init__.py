"""Integrating samples: doublets, batch correction, and mapping new cells onto a reference."""
