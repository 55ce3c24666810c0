"""The methods of `Graph`, by subject. Each checks its arguments and appends one or a few nodes."""
