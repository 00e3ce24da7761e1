# Data-parallel gradients. Sizes count elements.
kernel_name: allreduce_large
function_name: allreduce
starts: 134217728
steps: 600000
ends: 1200000000
