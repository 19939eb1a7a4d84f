"""Data sets as NumPy batches, so that every framework sees the same examples in the same order."""
