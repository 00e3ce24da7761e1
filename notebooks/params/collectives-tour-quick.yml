small_size: 1KiB
