"""Finding what changed in each case's nightly history."""
