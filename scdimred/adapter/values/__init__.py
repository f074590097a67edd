"""An AnnData's matrices, and what they hold: counts, normalised, logged or scaled values."""
