budget: 500
blocks: 12
block_ms: 300
