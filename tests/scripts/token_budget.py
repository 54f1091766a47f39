"""Batches sentences by a budget of tokens, and skips a batch that runs out, as fairseq does."""

import random
import sys

import torch
from torch import nn

budget, lengths = int(sys.argv[1]), [16, 32, 64, 512] * 30
random.Random(0).shuffle(lengths)
batches = [torch.ones(max(budget // length, 1), length, dtype=torch.int64) for length in lengths]
model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 64)).cuda()
optimizer, skipped = torch.optim.Adam(model.parameters()), 0


def train_step(tokens):
    heads = model(tokens.cuda()).unflatten(2, (16, 4)).transpose(1, 2)
    ((heads @ heads.mT).softmax(-1) @ heads).sum().backward()
    optimizer.step()


for tokens in batches:
    try:
        train_step(tokens)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        skipped += 1
        torch.cuda.empty_cache()
    optimizer.zero_grad()
