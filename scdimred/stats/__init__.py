"""Statistics of a Matrix, each one scan: per partition, merged in float64, finished."""
