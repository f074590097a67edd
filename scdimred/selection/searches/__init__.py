"""Greedy searches for genes: the forward and backward wrappers, and mRMR."""
