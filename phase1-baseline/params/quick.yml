size_factor: 4
blocks: 10
