"""The workloads of `selfcheck --backend=torch`, which need only PyTorch. Usage: samples NAME"""

import sys
from typing import Any

import torch
from torch import nn

_VOCABULARY, _WIDTH, _HEADS, _LENGTH, _BLOCKS = 8000, 512, 8, 256, 4


def _train(model: Any, samples: Any, in_16_bits: bool = False) -> None:
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    for _ in range(3):
        with torch.autocast("cuda", torch.float16, enabled=in_16_bits):
            loss = model(samples.cuda()).log_softmax(-1).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def transformer() -> None:
    blocks = (nn.TransformerEncoderLayer(_WIDTH, _HEADS, batch_first=True) for _ in range(_BLOCKS))
    model = nn.Sequential(
        nn.Embedding(_VOCABULARY, _WIDTH), *blocks, nn.Linear(_WIDTH, _VOCABULARY)
    )
    _train(model, torch.ones(16, _LENGTH, dtype=torch.int64), in_16_bits=True)


def conv_net() -> None:
    model = nn.Sequential()
    for inputs, filters in ((3, 32), (32, 64), (64, 128)):
        model.extend([nn.Conv2d(inputs, filters, 3), nn.BatchNorm2d(filters), nn.MaxPool2d(2)])
    _train(model, torch.ones(64, 3, 96, 96))


def lstm() -> None:
    class Outputs(nn.LSTM):
        def forward(self, inputs: Any) -> Any:
            return super().forward(inputs)[0]

    _train(Outputs(_WIDTH, _WIDTH, 2, bidirectional=True), torch.ones(_LENGTH, 32, _WIDTH))


if __name__ == "__main__":
    {"transformer": transformer, "conv_net": conv_net, "lstm": lstm}[sys.argv[1]]()
