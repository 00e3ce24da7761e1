search_seconds: 60
blocks: 24
block_ms: 1000
