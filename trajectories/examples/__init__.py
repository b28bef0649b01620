"""Agents in one file each. Run one with `python -m trajectories.examples.dqn`."""
