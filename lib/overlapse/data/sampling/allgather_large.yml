# Gathering sharded parameters. Sizes count elements.
kernel_name: allgather_large
function_name: allgather
starts: 134217728
steps: 600000
ends: 1200000000
