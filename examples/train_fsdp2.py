"""A small transformer trained with FSDP2 on random data. It knows nothing of overlapse.

    torchrun --standalone --nproc-per-node 2 examples/train_fsdp2.py

Without a GPU it runs a far smaller model on gloo.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--tokens", type=int, default=8192 if on_gpu else 64, help="for each rank")
    parser.add_argument("--log-every", type=int, default=100)
    options = parser.parse_args()
    width, sequence = (2048, 1024) if on_gpu else (64, 32)

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")

    torch.manual_seed(0)
    with device:
        layers = [
            nn.TransformerEncoderLayer(width, 16, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(6)
        ]
    model = nn.Sequential(*layers)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(torch.bfloat16 if on_gpu else None, torch.float32)
    for module in [*layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=on_gpu)

    torch.manual_seed(1 + dist.get_rank())
    began = time.perf_counter()
    for step in range(1, options.steps + 1):
        inputs = torch.randn(max(1, options.tokens // sequence), sequence, width, device=device)
        outputs = model(inputs)
        loss = nn.functional.mse_loss(outputs.float(), inputs.roll(1, -1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % options.log_every == 0 and dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.6f} after {time.perf_counter() - began:.2f} s")
    time.sleep(0.2)  # A gloo thread that still holds the last tensors would abort the exit.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
