channels: [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
blocks: 12
block_ms: 200
