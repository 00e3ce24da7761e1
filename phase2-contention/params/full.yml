size_factor: 4
channels: [4]
stress_sources: [stream, process]
blocks: 8
