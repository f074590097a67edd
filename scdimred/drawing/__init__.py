"""Colours, rasters and charts from arrays and tables. Shared by `pl` and the report."""
