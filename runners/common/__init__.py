"""What the runners of several frameworks share."""
