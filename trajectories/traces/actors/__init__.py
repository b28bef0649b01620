"""Pushing from other processes."""
