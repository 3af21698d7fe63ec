"""Schedules: workers agree through the broker on who runs each tick."""
