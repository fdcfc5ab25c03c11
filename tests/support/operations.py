"""What people do in a forward pass. Each operation takes two activations and gives one like them.

`net` holds the layers, and `net.note` records whatever the code has seen on the way.
"""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

CHANNELS, HEIGHT, WIDTH = 8, 4, 6


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = (nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1) for _ in range(2))
        self.point = nn.Conv2d(CHANNELS, CHANNELS, 1, bias=False)
        self.strided = nn.Conv2d(CHANNELS, CHANNELS, 3, 2, 1, groups=2)
        self.whole = nn.Conv2d(CHANNELS, CHANNELS, (HEIGHT, WIDTH))
        self.mirrored = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, padding_mode="reflect")
        self.hooked = nn.Conv2d(CHANNELS, CHANNELS, 1)
        self.norm, self.group_norm = nn.BatchNorm2d(CHANNELS), nn.GroupNorm(2, CHANNELS)
        self.along_channels, self.along_rows = (
            nn.Linear(CHANNELS, CHANNELS),
            nn.Linear(WIDTH, WIDTH),
        )
        self.scale = nn.Parameter(torch.randn(CHANNELS, 1, 1))
        self.hooked.register_forward_pre_hook(lambda _, inputs: self.note(inputs[0].stride()))
        self.hooked.register_forward_hook(self._keep_and_halve)
        self.noted = []

    def note(self, *values):
        self.noted += values

    def _keep_and_halve(self, _module, _inputs, output):
        self.note(output)
        output.flatten(2)[..., ::2].mul_(0.5)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        return inputs.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Reversal(torch.autograd.Function):
    """It returns its very input, which autograd turns into a view."""

    @staticmethod
    def forward(ctx, inputs):
        return inputs

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def then(_effect, result):
    return result


def with_gradient_hook(net, a, _):
    # Reading `grad_fn` renews that of a view that was written to. PyTorch crashes on a stale one.
    if a.grad_fn is not None:
        a.register_hook(lambda gradient: then(net.note(gradient.clone()), gradient * 0.5))
    return a


def assigned(_, a, b):
    a[:, :3] = b[:, 3:6] * 2
    return a


def without_gradients(net, a, b):
    with torch.no_grad():
        target = net.conv(b).sigmoid()
    return a * target


def under_autocast(net, a, _):
    with torch.autocast("cpu", enabled=False):
        return net.point(a)


def noisy_block(net):
    return lambda x: functional.dropout(net.point(net.conv(x).tanh()), 0.3)


def enlarged(tensor):
    return functional.interpolate(tensor, (HEIGHT, WIDTH))


LAYERS = {
    "conv": lambda net, a, b: net.conv(a),
    "point": lambda net, a, b: net.point(a),
    "strided": lambda net, a, b: enlarged(net.strided(a)),
    "one pixel": lambda net, a, b: b + functional.dropout(net.whole(a).flatten(1))[..., None, None],
    "dense conv": lambda net, a, b: net.mirrored(a),
    "batch norm": lambda net, a, b: net.norm(a),
    "batch norm, relu_": lambda net, a, b: net.norm(a).relu_(),
    "residual": lambda net, a, b: net.norm(net.conv(a)).add_(b).relu_(),
    "group norm": lambda net, a, b: net.group_norm(a),
    "along channels": lambda net, a, b: net.along_channels(a.movedim(1, 3)).movedim(3, 1),
    "along rows": lambda net, a, b: net.along_rows(a),
    "max pool": lambda net, a, b: functional.max_pool2d(a, 3, 1, 1),
    "mean pool": lambda net, a, b: functional.avg_pool2d(a, 3, 1, 1),
    "gate": lambda net, a, b: a * net.point(functional.adaptive_avg_pool2d(b, 1)).sigmoid(),
    "centred": lambda net, a, b: a - b.mean((2, 3), keepdim=True),
}
ARITHMETIC = {
    "relu": lambda net, a, b: functional.relu(a),
    "gelu": lambda net, a, b: functional.gelu(a),
    "sum": lambda net, a, b: a + b,
    "product": lambda net, a, b: a * b.tanh(),
    "reversed": lambda net, a, b: 1 - a / 2,
    "scaled": lambda net, a, b: net.scale * a,
    "by keyword": lambda net, a, b: torch.add(input=a, other=b, alpha=0.5),
    "where": lambda net, a, b: torch.where(a > 0.1, a, b),
    "softmax": lambda net, a, b: a.softmax(1),
    "double": lambda net, a, b: a.double().sin().float(),
}
VIEWS = {
    "view": lambda net, a, b: a.view(len(a), -1).view_as(a),
    "reshape": lambda net, a, b: a.reshape(len(a), CHANNELS, WIDTH, HEIGHT).transpose(2, 3),
    "strided view": lambda net, a, b: a.as_strided(a.shape, (*a.stride()[:2], 1, 1)) + b,
    "contiguous": lambda net, a, b: a.contiguous(),
    "channels last": lambda net, a, b: a.contiguous(memory_format=torch.channels_last),
    "clone": lambda net, a, b: a.clone(),
    "detach": lambda net, a, b: a.detach(),
    "shuffle": lambda net, a, b: torch.cat([a.chunk(2, 1)[1], b[:, : CHANNELS // 2]], 1),
}
WRITES = {
    "relu_": lambda net, a, b: functional.relu(a, inplace=True),
    "add_": lambda net, a, b: a.add_(b),
    "mul_": lambda net, a, b: then(a.mul_(0.5), b),
    "through flatten": lambda net, a, b: then(a.flatten(1).clamp_(min=0), a),
    "through a slice": lambda net, a, b: then(a[::2].zero_(), a),
    "through data": lambda net, a, b: then((own := net.point(a)).data.mul_(3), own),
    "through numpy": lambda net, a, b: then((own := net.point(a)).detach().numpy()[0].fill(1), own),
    "assigned": assigned,
    "copy_": lambda net, a, b: a.copy_(b * 2),
    "out": lambda net, a, b: then(torch.neg(b.detach(), out=(own := net.point(a)).detach()), own),
}
DRAWS = {
    "randn_like": lambda net, a, b: a + torch.randn_like(a),
    "dropout": lambda net, a, b: functional.dropout(a, 0.4),
    "dropout_": lambda net, a, b: functional.dropout(a, 0.4, inplace=True),
    "dropout2d": lambda net, a, b: functional.dropout2d(a),
    "rrelu": lambda net, a, b: functional.rrelu(a, training=True),
    "drop path": lambda net, a, b: a * a.new_empty(len(a), 1, 1, 1).bernoulli_(0.7),
}
OTHERS = {
    "forward hook": lambda net, a, b: net.hooked(a),
    "gradient hook": with_gradient_hook,
    "kept": lambda net, a, b: then(net.note(a), b),
    "asked": lambda net, a, b: then(net.note(a.stride(), a.is_contiguous()), a),
    "branch": lambda net, a, b: net.conv(a) if a.sum() > 0.1 else b,
    "checkpoint": lambda net, a, b: checkpoint(noisy_block(net), a, use_reentrant=False),
    "reentrant": lambda net, a, b: checkpoint(noisy_block(net), a, use_reentrant=True),
    "own function": lambda net, a, b: StraightThrough.apply(a),
    "reversal": lambda net, a, b: Reversal.apply(a),
    "no_grad": without_gradients,
    "no autocast": under_autocast,
    "vmap": lambda net, a, b: torch.vmap(torch.sin)(a),
}
OPERATIONS = {**LAYERS, **ARITHMETIC, **VIEWS, **WRITES, **DRAWS, **OTHERS}
