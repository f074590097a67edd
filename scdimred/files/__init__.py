"""`sd.read`, `sd.write` and `sd.convert`, and the `result.zarr` of a run."""
