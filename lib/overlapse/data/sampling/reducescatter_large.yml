# Sharded gradients. Sizes count elements.
kernel_name: reducescatter
function_name: reducescatter
starts: 134217728
steps: 600000
ends: 1200000000
