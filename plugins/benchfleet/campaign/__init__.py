"""A campaign away from the hosts: planning, dispatching, validating, loading and analysing."""
