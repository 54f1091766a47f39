"""Residual blocks in a plain PyTorch loop. Its words choose: compile, ddp, fsdp, keep, evaluate."""

import sys

import torch
from torch import nn
from torch.utils import data


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(512, 4096), nn.Linear(4096, 512)

    def forward(self, x):
        for layer in (self.up, nn.functional.gelu, self.down):  # a loop, which tfmem probes
            x = layer(x) if x.dim() > 1 else x
        return x


if {"ddp", "fsdp"} & set(sys.argv):
    torch.distributed.init_process_group("nccl")
model = nn.Sequential(*(Block() for _ in range(4))).cuda()
if "ddp" in sys.argv:
    model = nn.parallel.DistributedDataParallel(model.append(nn.SyncBatchNorm(128).cuda()))
if "fsdp" in sys.argv:
    from torch.distributed.fsdp import fully_shard

    for part in (*model, model):
        fully_shard(part)
if "compile" in sys.argv:
    model = torch.compile(model, fullgraph=True)
optimizer = torch.optim.AdamW(model.parameters())
samples, kept = data.TensorDataset(torch.ones(1, 128, 512).expand(10**4, -1, -1)), []
for (x,) in data.DataLoader(samples, batch_size=32):
    loss = model(x.cuda()).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.eval()
if "evaluate" in sys.argv:
    print(model(torch.ones(96, 128, 512, device="cuda")).shape)
for _ in range(12 * ("keep" in sys.argv)):
    kept.append(model(x.cuda()).mean())
counts = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
print("COUNTS {} {}\n".format(*counts), end="")
