"""What runs on which GPU, driver and platform."""
