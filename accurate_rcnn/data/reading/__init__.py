"""From annotation files and images to a validated `Dataset`."""
