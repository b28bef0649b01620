"""Waiting and working ahead: what a trajectory needs once there are threads."""
