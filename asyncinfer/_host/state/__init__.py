"""What the host knows of its models, streams and jobs, and the rules for changing that."""
