size_factor: 2
blocks: 16
