search_seconds: 15
blocks: 16
block_ms: 400
