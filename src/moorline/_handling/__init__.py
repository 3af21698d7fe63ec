"""What serving methods and handling events have in common."""
