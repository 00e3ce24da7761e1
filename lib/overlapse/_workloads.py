"""Descriptions of the training steps that ranks can run."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ProxyShape:
    """Layers of square matrix products, each followed by an all-reduce that overlaps the next."""

    layers: int
    matrix_size: int
    products: int
    size_bytes: int
    tail_bytes: int = 0  # One more all-reduce after the last layer, which nothing hides.

    def bucket_sizes(self) -> list[int]:
        """Buckets of a whole number of layers that divide the step evenly."""
        counts = [n for n in range(1, self.layers + 1) if self.layers % n == 0]
        return [n * self.size_bytes for n in counts]


@dataclass(frozen=True, kw_only=True)
class TransformerShape:
    parallelism: str  # ddp or fsdp2
    tokens: int  # Per rank and step.
    layers: int = 6
    width: int = 2048
    heads: int = 16
    sequence: int = 1024
