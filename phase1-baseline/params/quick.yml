collectives: [all_reduce, all_gather, reduce_scatter]
size_factor: 4
blocks: 10
