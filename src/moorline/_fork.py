"""Noticing that this process is a forked child."""
