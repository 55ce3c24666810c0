"""Getting a winner: from the cache, or by a search whose result is stored."""
