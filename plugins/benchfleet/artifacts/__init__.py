"""Raw files: how they are written, and where they are kept."""
