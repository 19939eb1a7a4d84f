"""The source of a PyTorch job's steps. `source` starts its parts."""
