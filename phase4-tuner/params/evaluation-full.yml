budget: 500
blocks: 30
block_ms: 1000
