"""The source of a JAX job's steps. `source` starts its parts."""
