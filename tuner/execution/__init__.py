"""Programs made ready to launch: stored ones, rebuilt ones and untuned ones."""
