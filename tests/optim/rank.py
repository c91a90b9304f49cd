"""One of the two processes of test_distributed.py: `python -m tests.optim.rank RANK DIRECTORY`."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from tests.optim.factories import FACTORIES

STEPS = range(4)


def create_model():
    """Return a model with one terminal in each rank's shard. Rank 1's shards of the last layer are empty."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    model[0].weight.data[0, 0], model[0].weight.data[-1, 0] = -3, 2
    return model


def train_model(model, optimizer, steps, rows=slice(None)):
    for step in steps:
        inputs = torch.randn(8, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(step))[rows]
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
    return [(p.full_tensor() if hasattr(p, "full_tensor") else p).detach() for p in model.parameters()]


def main(rank, directory):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    dist.init_process_group("gloo", (directory / "store").as_uri(), timedelta(minutes=5), 2, rank)
    mesh, rows, results = dist.init_device_mesh("cpu", (2,)), slice(rank, None, 2), {}

    def shard_model(model):
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    for name, factory in FACTORIES.items():
        model = nn.parallel.DistributedDataParallel(create_model(), gradient_as_bucket_view=True)
        results["ddp", name] = train_model(model, factory(model.parameters()), STEPS, rows)

        model = parallelize_module(create_model(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        results["tensor parallel", name] = train_model(model, factory(model.parameters()), STEPS)

        model = shard_model(create_model())
        optimizer = factory(model.parameters())
        train_model(model, optimizer, STEPS[:2], rows)
        checkpoint.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=directory / name)
        results["fsdp2", name] = train_model(model, optimizer, STEPS[2:], rows)

        model = shard_model(create_model())
        optimizer = factory(model.parameters())
        saved = dict(enumerate(get_state_dict(model, optimizer)))
        checkpoint.load(saved, checkpoint_id=directory / name)
        set_state_dict(model, optimizer, model_state_dict=saved[0], optim_state_dict=saved[1])
        results["fsdp2 resumed", name] = train_model(model, optimizer, STEPS[2:], rows)

    torch.save(results, directory / f"{rank}.pt")
    dist.barrier()
    os._exit(0)  # gloo's threads can abort a normal shutdown of the interpreter


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
