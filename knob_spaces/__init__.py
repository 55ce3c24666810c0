"""What can be chosen: engines, knobs, candidates and limits. Imports no GPU library."""
