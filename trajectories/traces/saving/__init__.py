"""Traces as a checkpoint, and back."""
