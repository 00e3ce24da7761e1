collectives: all
min_size: 16
size_factor: 2
channels: [4, 16]
blocks: 16
