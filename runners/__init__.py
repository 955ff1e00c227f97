"""One runner per framework: a converted program on a device, with its four timed phases."""
