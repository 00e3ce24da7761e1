size_factor: 16
blocks: 6
