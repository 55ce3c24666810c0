"""Running plans on the caller's arrays and streams."""
