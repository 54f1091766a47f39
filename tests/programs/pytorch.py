"""Ordinary PyTorch programs, drawn from its API. Usage: pytorch.py [PROGRAM...]

Each uses the card if there is one, and returns what the simulated card has to get right.
"""

import copy
import json
import os
import sys
import tempfile
import traceback

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.utils import checkpoint, data

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
X, LABELS = torch.rand(279, 6), torch.arange(279) % 3
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def small():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)).to(
        DEVICE
    )


def loader(**options):
    return data.DataLoader(data.TensorDataset(X, LABELS), 4, **options)


def shape_after_a_step(model, *inputs, pick=lambda outputs: outputs):
    outputs = pick(model.to(DEVICE)(*(each.to(DEVICE) for each in inputs)))
    outputs.float().sum().backward()
    return list(outputs.shape)


@program
def workers_and_pinned_memory():
    model, seen, right = small(), 0, 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for _ in range(3):
        for x, y in loader(num_workers=2, pin_memory=DEVICE == "cuda", drop_last=True):
            x, y = x.to(DEVICE, non_blocking=True), y.to(DEVICE, non_blocking=True)
            optimizer.zero_grad()
            F.cross_entropy(outputs := model(x), y).backward()
            optimizer.step()
            seen, right = seen + len(y), right + (outputs.argmax(1) == y).sum().item()
        schedule.step()
        print("%d of %d" % (right, seen), f"{right:d}, {right / seen:.0%}", outputs)  # noqa: UP031
    return seen, schedule.get_last_lr()


@program
def autocast_with_a_scaler():
    model, scaler = small(), torch.amp.GradScaler(DEVICE, growth_interval=2)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(X.to(DEVICE)).mean() * 1e-6
        assert torch.isfinite(loss)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return scaler.get_scale(), [int(each["step"]) for each in optimizer.state.values()]


@program
def every_optimizer():
    kinds = [each for each in vars(torch.optim).values() if isinstance(each, type)]
    slots = {}
    for kind in kinds:
        if kind.__name__ not in ("Optimizer", "SparseAdam", "LBFGS"):
            model = nn.Linear(6, 3, bias=False).to(DEVICE)
            optimizer = kind(model.parameters(), lr=0.1)
            model(X.to(DEVICE)).sum().backward()
            optimizer.step()
            slots[kind.__name__] = sorted(optimizer.state[model.weight])
    return slots


@program
def sizes_that_follow_small_values():
    labels, model = LABELS.to(DEVICE), small()
    outputs = model(X.to(DEVICE))
    chosen = outputs[labels == 1]
    outputs.clone().index_put_((labels > 0,), torch.ones(186, 3, device=DEVICE))
    chosen.sum().backward()
    return [
        list(chosen.shape),
        len(torch.masked_select(outputs[:, 0], labels == 2)),
        torch.nonzero(labels[:7]).tolist(),
        labels.unique(return_counts=True)[1].tolist(),
        torch.bincount(labels).tolist(),
        F.one_hot(labels).shape[1],
        len(outputs.repeat_interleave(labels, 0)),
        int(torch.arange(9, device=DEVICE).cumsum(0)[4:].max()),
        bool(torch.ones_like(outputs).all()),
        torch.where(labels[:5] == 0)[0].cpu().numpy().tolist(),
    ]


@program
def recurrent_layers():
    shapes = []
    for kind in (nn.LSTM, nn.GRU, nn.RNN):
        layer = kind(6, 8, num_layers=2, bidirectional=True, dropout=0.1).to(DEVICE)
        lengths = (torch.tensor([[1, 1, 0], [1, 0, 0]], device=DEVICE) > 0).sum(1)
        packed = rnn.pack_padded_sequence(torch.ones(3, 2, 6, device=DEVICE), lengths.cpu())
        outputs = rnn.pad_packed_sequence(layer(packed)[0])[0]
        outputs.sum().backward()
        shapes.append(list(outputs.shape))
    return shapes


@program
def attention():
    layer = nn.TransformerEncoderLayer(64, 4, 32, 1 / 8, batch_first=True)  # cuDNN drops 16ths
    shapes = [shape_after_a_step(copy.deepcopy(layer), torch.ones(2, 16, 64))]
    shapes.append(shape_after_a_step(layer.bfloat16(), torch.ones(2, 16, 64).bfloat16()))
    kernels = nn.attention.SDPBackend
    with nn.attention.sdpa_kernel(kernels.CUDNN_ATTENTION if DEVICE == "cuda" else kernels.MATH):
        shapes.append(shape_after_a_step(layer, torch.ones(2, 16, 64).bfloat16()))
    with torch.inference_mode():
        padding = torch.arange(16, device=DEVICE).expand(2, 16) > 9
        encoder = nn.TransformerEncoder(layer.float(), 2).eval()
        outputs = encoder(torch.ones(2, 16, 64, device=DEVICE), src_key_padding_mask=padding)
    return [*shapes, list(outputs.shape)]


@program
def images():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(8, 8, 3, groups=8), nn.ConvTranspose2d(8, 4, 2, 2), nn.GroupNorm(2, 4)]
    layers += [nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(3)]
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    torch.backends.cudnn.benchmark = True

    def warped(images):
        grid = F.affine_grid(torch.ones(2, 2, 3, device=DEVICE), images.shape, align_corners=True)
        return F.grid_sample(images, grid, align_corners=True)

    return shape_after_a_step(model, torch.ones(2, 3, 16, 16), pick=warped)


@program
def embeddings():
    tokens, sparse = torch.arange(24).view(4, 6), nn.Embedding(2**12, 32, sparse=True)
    shapes = [shape_after_a_step(each, tokens) for each in (sparse, nn.EmbeddingBag(30, 4))]
    torch.optim.SparseAdam(sparse.parameters()).zero_grad()
    return shapes


@program
def derivatives():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Tanh()).to(DEVICE), X.to(DEVICE).clone()
    x.requires_grad_()
    for is_reentrant in (False, True):
        checkpoint.checkpoint(model, x, use_reentrant=is_reentrant).sum().backward()
    [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.norm().backward()
    return list(torch.func.vmap(torch.func.jacrev(model))(x[:5]).shape)


@program
def mathematics():
    x = torch.eye(8, device=DEVICE, requires_grad=True) * 2
    results = [torch.fft.rfft(x).abs(), torch.linalg.cholesky(x), torch.linalg.inv(x)]
    results += [torch.linalg.solve(x, x), torch.linalg.eigh(x)[0], torch.linalg.qr(x)[0]]
    results += [x[0] @ x[1], x.lgamma(), torch.cdist(x, x), x.sort()[0], x.topk(2)[0]]
    sum(each.sum() for each in results).backward()
    return [list(each.shape) for each in results]


@program
def distributions():
    logits = small()(X.to(DEVICE))
    choices = torch.distributions.Categorical(logits=logits)
    noise = torch.distributions.Normal(logits, logits.exp()).rsample()
    (choices.log_prob(choices.sample()).sum() + noise.sum()).backward()
    return list(noise.shape)


@program
def saving_and_averaging():
    model = small()
    average = torch.optim.swa_utils.AveragedModel(model)
    average.update_parameters(model)
    torch.save({"model": model.state_dict(), "whole": model}, "saved.pt")
    saved = torch.load("saved.pt", map_location=DEVICE, weights_only=False)
    model.load_state_dict(saved["model"])
    return int(average.n_averaged), shape_after_a_step(saved["whole"], X)


@program
def initialising_large_weights():
    layer = nn.Linear(512, 512)
    for fill in (nn.init.trunc_normal_, nn.init.xavier_uniform_, nn.init.orthogonal_):
        fill(layer.weight)
    with torch.device(DEVICE):
        nn.init.trunc_normal_(nn.Linear(512, 512).weight)
    layer = nn.utils.parametrizations.spectral_norm(layer)
    return shape_after_a_step(nn.Sequential(layer, nn.LazyLinear(2)), torch.ones(3, 512))


@program
def scripted_and_traced():
    model = small().eval()
    copies = [torch.fx.symbolic_trace(model), torch.export.export(model, (X.to(DEVICE),)).module()]
    if hasattr(torch.jit, "script"):
        copies += torch.jit.script(model), torch.jit.trace(model, X.to(DEVICE), check_trace=False)
    return [shape_after_a_step(each, X) for each in copies]


@program
def streams_and_its_own_readings():
    if DEVICE == "cuda":
        torch.cuda.memory._record_memory_history()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            start.record()
            x = X.pin_memory().cuda(non_blocking=True)
            end.record()
        torch.cuda.current_stream().wait_stream(stream)
        x.record_stream(torch.cuda.current_stream())
        torch.cuda.synchronize()
        torch.cuda.memory._record_memory_history(None)
        torch.cuda.empty_cache()
        print(start.elapsed_time(end), torch.cuda.mem_get_info(), torch.cuda.memory_summary())
        return X.pin_memory().is_pinned() and not X.is_pinned() and x.cpu().equal(X)
    return True


if __name__ == "__main__":
    for each in PROGRAMS:
        if each.__name__ in (sys.argv[1:] or [each.__name__]):
            os.chdir(tempfile.mkdtemp())
            try:
                ending = {"returned": each()}
            except Exception as error:
                traceback.print_exc()
                ending = {"raised": type(error).__name__}
            print(f"\nENDED {each.__name__} {json.dumps(ending)}\n", end="", flush=True)
