min_size: 16
size_factor: 2
blocks: 30
