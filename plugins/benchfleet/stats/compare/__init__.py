"""Comparing trials by one field, like with like."""
