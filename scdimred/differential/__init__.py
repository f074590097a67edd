"""Tests between conditions in which the donor, not the cell, is the replicate."""
