"""The PyTorch engine and its models."""
