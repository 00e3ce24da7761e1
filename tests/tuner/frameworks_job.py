"""Trains a tiny model under each framework, with accumulation and clipping, on two gloo ranks.

It imports nothing of overlapse, and takes a folder for the results and the names of jobs. Each job
gets fresh ranks from torchrun's launcher. They are forked, so the frameworks are imported once.
"""

import gc
import os
import sys
import time
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import GradientAccumulationPlugin
from torch import nn
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

RANKS, BATCH, PASSES, EPOCHS = 2, 4, 3, 3
BATCHES = 4 * PASSES + 2  # Each epoch ends on a short step. Knobs are set after step 8.
WIDTH, CLIP = 512, 0.5  # A layer's weights take 1 MiB.


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(Block(WIDTH, WIDTH) for _ in range(3)))
        self.head, self.losses = nn.Linear(WIDTH, 1), []

    def forward(self, x):
        loss = (self.head(self.layers(x))[:, 0] - x[:, 0]).square().mean()
        self.losses.append(loss.item())
        return {"loss": loss}


def examples():
    data = torch.Generator().manual_seed(0)
    return [{"x": x} for x in torch.randn(RANKS * BATCH * BATCHES, WIDTH, generator=data)]


def sgd(model):
    """Adam would hide a gradient of the wrong scale."""
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)


def with_trainer(net, out):
    arguments = TrainingArguments(
        out,
        use_cpu=True,
        ddp_backend="gloo",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=PASSES,
        max_grad_norm=CLIP,
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(net, arguments, train_dataset=examples(), optimizers=(sgd(net), None)).train()


def with_accelerate(net, _, sync_each_batch=False, fsdp=False):
    accumulation = GradientAccumulationPlugin(num_steps=PASSES, sync_each_batch=sync_each_batch)
    accelerator = Accelerator(cpu=True, gradient_accumulation_plugin=accumulation)
    if fsdp:  # accelerate chooses FSDP only on accelerators, though its code for it runs on CPU.
        PartialState().distributed_type = accelerator.state.distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            reshard_after_forward=True,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["Block"],
        )
    model, optimizer, batches = accelerator.prepare(net, sgd(net), DataLoader(examples(), BATCH))
    for _ in range(EPOCHS):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()


class Automatic(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def configure_optimizers(self):
        return sgd(self)

    def training_step(self, batch, _):
        return self.net(**batch)["loss"]


class Manual(Automatic):
    automatic_optimization = False

    def training_step(self, batch, number):
        self.manual_backward(self.net(**batch)["loss"] / PASSES)
        if (number + 1) % PASSES == 0 or self.trainer.is_last_batch:
            optimizer = self.optimizers()
            self.clip_gradients(optimizer, CLIP, "norm")
            optimizer.step()
            optimizer.zero_grad()


def with_lightning(net, out, manual=False):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp",
        max_epochs=EPOCHS,
        barebones=True,
        default_root_dir=out,
        **({} if manual else {"accumulate_grad_batches": PASSES, "gradient_clip_val": CLIP}),
    )
    trainer.fit((Manual if manual else Automatic)(net), DataLoader(examples(), BATCH))


JOBS = {
    "trainer": (with_trainer, {}),
    "accelerate-ddp": (with_accelerate, {"sync_each_batch": True}),
    "accelerate-fsdp": (with_accelerate, {"fsdp": True}),
    "lightning": (with_lightning, {}),
    "lightning-manual": (with_lightning, {"manual": True}),
}


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().flatten()


def rank(name, out):
    """Saves what the model learnt, and how torch itself says that each step communicated."""
    if os.environ["RANK"] == "0":
        os.dup2(os.open(out / f"{name}.log", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    net, collectives, views = Net(), [], []

    def after_step(*_):
        collectives.append(dist.group.WORLD._get_sequence_number_for_group())
        gradient = net.head.bias.grad
        plain = not isinstance(gradient, DTensor)
        views.append(plain and gradient.untyped_storage().nbytes() > gradient.nbytes)

    register_optimizer_step_post_hook(after_step)
    train, options = JOBS[name]
    train(net, str(out), **options)
    result = {
        "losses": torch.tensor(net.losses),
        "weights": torch.cat([whole(weights) for weights in net.parameters()]),
        "collectives": collectives[-2] - collectives[-3],  # Of the last full step.
        "views": views[-2],
    }
    torch.save(result, out / f"{name}-{dist.get_rank()}.pt")
    dist.barrier()
    time.sleep(0.2)  # A gloo thread that still holds the last tensors would abort the exit.
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()  # Or each rank would copy every page of the imports, to look for cycles.
    for name in sys.argv[2:]:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=RANKS,
            run_id=name,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            start_method="fork",
        )
        elastic_launch(config, rank)(name, Path(sys.argv[1]))
