"""The steps of one trial on one host."""
