"""What everything else builds on: settings, names, ids and headers."""
