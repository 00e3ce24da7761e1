"""The NCCL tuner plugin, its build and binding, and the search for a policy."""
