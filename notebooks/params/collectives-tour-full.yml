large_size: 256MiB
