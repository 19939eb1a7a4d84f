"""The benchfleet command."""
