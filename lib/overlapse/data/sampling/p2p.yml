# Activations between pipeline stages. Sizes count elements.
kernel_name: p2p
function_name: p2p
starts: 2097152
steps: 65536
ends: 20971520
