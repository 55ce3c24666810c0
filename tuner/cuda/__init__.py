"""The CUDA driver: launches, streams, events and managed memory."""
