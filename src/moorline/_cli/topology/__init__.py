"""What a service needs on the broker, against what is there."""
