"""Usage: python torch_programs.py NAME. Trains or runs one PyTorch program for three steps."""

import itertools
import sys

import torch
from torch import nn


def train(model, *inputs, dtype=None, loss=lambda result: result.float().square().mean()):
    model.cuda().train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    for _ in range(3):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            value = loss(model(*(each.cuda() for each in inputs)))
        value.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.inference_mode()
def predict(model, x):
    model.cuda().eval()
    for _ in range(3):
        model(x.cuda())


def vision(name, **options):
    from torchvision.models import get_model

    return get_model(name, weights=None, **options)


def images(batch, side=224):
    return torch.ones(batch, 3, side, side)


def autotuned():
    torch.backends.cudnn.benchmark = True
    train(vision("resnet50"), images(64))


def channels_last():
    last = {"memory_format": torch.channels_last}
    train(vision("resnet50").to(**last), images(128).to(**last), dtype=torch.bfloat16)


def segmentation():
    model = vision("deeplabv3_resnet50", weights_backbone=None)
    train(model, images(4, 512), loss=lambda result: result["out"].mean())


def convolutions(kind, widths, *arguments, **options):
    pairs = itertools.pairwise(widths)
    parts = [(kind(*pair, *arguments, **options), nn.ReLU()) for pair in pairs]
    return nn.Sequential(*(each for part in parts for each in part))


def recurrent(kind, **options):
    model = kind(256, 1024, 2, bidirectional=True)
    train(model, torch.ones(400, 64, 256), loss=lambda result: result[0].float().mean(), **options)


def encoder(**options):
    block = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    train(nn.TransformerEncoder(block, 6), torch.ones(16, 1024, 768), **options)


def llama(**options):
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, **options))


def train_on_tokens(model, batch, length, **options):
    tokens = torch.ones(batch, length, dtype=torch.int64)
    train(model, tokens, loss=lambda result: result.logits.float().logsumexp(-1).mean(), **options)


def bert():
    import transformers

    train_on_tokens(transformers.BertForMaskedLM(transformers.BertConfig()), 8, 512)


def lora():
    import peft

    model = llama().bfloat16()
    model.gradient_checkpointing_enable()
    train_on_tokens(peft.get_peft_model(model, peft.LoraConfig()), 4, 2048)


def generate():
    tokens = torch.ones(32, 512, dtype=torch.int64, device="cuda")
    llama().bfloat16().cuda().generate(tokens, min_new_tokens=32, max_new_tokens=32)


def dense():
    return nn.Sequential(*(each for _ in range(6) for each in (nn.Linear(4096, 4096), nn.GELU())))


def noise(*shape):
    return torch.rand(shape, device="cuda")


PROGRAMS = {
    "dense": lambda: train(dense(), torch.ones(8192, 4096)),
    "dense_compiled": lambda: train(torch.compile(dense()), torch.ones(8192, 4096)),
    "table": lambda: train(nn.Embedding(1_000_000, 128), torch.ones(4096, 40, dtype=torch.int64)),
    "resnet50": lambda: train(vision("resnet50"), images(64)),
    "resnet50_autotuned": autotuned,
    "resnet50_channels_last": channels_last,
    "resnet50_float16": lambda: train(vision("resnet50"), images(128), dtype=torch.float16),
    "resnet50_predict": lambda: predict(vision("resnet50"), images(256)),
    "vgg16": lambda: train(vision("vgg16"), images(32)),
    "vgg16_predict": lambda: predict(vision("vgg16"), images(64)),
    "efficientnet": lambda: train(vision("efficientnet_b0"), images(64)),
    "convnext": lambda: train(vision("convnext_tiny"), images(32)),
    "vit": lambda: train(vision("vit_b_16"), images(64), dtype=torch.bfloat16),
    "segmentation": segmentation,
    "conv_1d": lambda: train(
        convolutions(nn.Conv1d, [16, 256, 256, 256], 7, dilation=4), torch.ones(32, 16, 8192)
    ),
    "conv_3d": lambda: train(
        convolutions(nn.Conv3d, [1, 32, 32, 32], 3), torch.ones(2, 1, 128, 128, 128)
    ),
    "decoder": lambda: train(
        convolutions(nn.ConvTranspose2d, [512, 256, 128, 64, 3], 4, 2, 1),
        torch.ones(256, 512, 8, 8),
    ),
    "lstm": lambda: recurrent(nn.LSTM),
    "lstm_float16": lambda: recurrent(nn.LSTM, dtype=torch.float16),
    "gru": lambda: recurrent(nn.GRU),
    "encoder": encoder,
    "encoder_bfloat16": lambda: encoder(dtype=torch.bfloat16),
    "bert": bert,
    "llama_bfloat16": lambda: train_on_tokens(llama(), 4, 1024, dtype=torch.bfloat16),
    "llama_lora": lora,
    "llama_generate": generate,
    "sort": lambda: noise(100_000_000).sort(),
    "top_k": lambda: (noise(1024, 256) @ noise(256, 200_000)).topk(100),
    "fft": lambda: torch.fft.irfft2(torch.fft.rfft2(noise(64, 1024, 1024)) ** 2),
    "fft_prime": lambda: torch.fft.fft(noise(256, 100_003)),
    "solve": lambda: torch.linalg.solve(noise(8192, 8192), noise(8192, 64)),
    "qr": lambda: torch.linalg.qr(noise(16384, 4096)),
    "eigh": lambda: torch.linalg.eigh(noise(6144, 6144)),
    "svd": lambda: torch.linalg.svd(noise(8192, 2048), full_matrices=False),
}

if __name__ == "__main__":
    PROGRAMS[sys.argv[1]]()
