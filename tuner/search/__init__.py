"""The search: which candidates to measure, in what order, and when to stop."""
