channels: [2, 4, 8, 16, 32]
blocks: 8
block_ms: 100
