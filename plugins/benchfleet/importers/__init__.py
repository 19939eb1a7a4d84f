"""Bringing other tools' results into the store and the warehouse."""
