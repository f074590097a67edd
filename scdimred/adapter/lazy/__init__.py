"""The parts of an AnnData that stay on disk: matrices, cell names, and the files behind them."""
