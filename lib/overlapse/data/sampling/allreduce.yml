# Tensor-parallel activations. Sizes count elements.
kernel_name: allreduce
function_name: allreduce
starts: 20971520
steps: 65536
ends: 134217728
