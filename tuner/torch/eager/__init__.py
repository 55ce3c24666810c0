"""`optimize`: layers that look for their own plans, and their autograd."""
