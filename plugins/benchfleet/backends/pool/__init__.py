"""Nodes that a scheduler lends: the allocations that hold them, and one file for each scheduler."""
