"""Random networks from a pool of operations, and a count of their FLOPs by PyTorch."""

import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import SqueezeExcitation, StochasticDepth


class Net(nn.Module):
    """Runs `run(self, x)`, with the keywords as its modules, parameters and attributes."""

    def __init__(self, run, /, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def conv(inputs, outputs, size=1, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


def vector(*shape):
    return nn.Parameter(torch.rand(shape) + 0.5)


def _forked(run, c, left, right, joined):
    """Two layers read the input, and a third reads what `run` makes of their outputs."""
    parts = {"a": conv(c, left), "b": conv(c, right, 3), "c": conv(joined, c)}
    return Net(lambda m, x: m.c(run(m.a(x), m.b(x))), **parts)


def _around(middle, c, inputs, outputs=None):
    middle = middle if isinstance(middle, nn.Module) else Net(lambda _, x, f=middle: f(x))
    return nn.Sequential(conv(c, inputs), middle, conv(outputs or inputs, c))


def _shuffled(x, groups=2):
    n, c, h, w = x.shape
    return x.view(n, groups, c // groups, h, w).transpose(1, 2).reshape(n, c, h, w)


def _added_to_a_half(a, b):
    a[:, : a.shape[1] // 2].add_(b)
    return a


def _attention(m, x):
    tokens = x.flatten(2).mT
    q, k, v = (f(tokens).unflatten(-1, (-1, 4)).transpose(1, 2) for f in (m.q, m.k, m.v))
    q, k = (t.cos() + torch.cat([-t[..., 2:], t[..., :2]], -1) for t in (m.norm(q), k))
    if m.is_fused:
        y = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    else:
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        y = (q @ k.mT * m.slopes).softmax(-1) @ v
    return x + m.o(y.transpose(1, 2).flatten(2)).mT.reshape(x.shape)


def _attention_block(c, keys, is_fused):
    layers = {"q": nn.Linear(c, 32), "k": nn.Linear(c, 4 * keys), "v": nn.Linear(c, 4 * keys)}
    layers |= {"o": nn.Linear(32, c), "norm": nn.RMSNorm(4)}
    slopes = {} if is_fused else {"slopes": vector(8, 1, 1)}
    return Net(_attention, is_fused=is_fused, **layers, **slopes)


def _fused_attention(m, x):
    q, k, v = m.qkv(x.flatten(2).mT).unflatten(-1, (3, -1, 4)).permute(2, 0, 3, 1, 4)
    weights = torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1)
    y = torch.einsum("bhij,bhjd->bihd", weights, v).flatten(2)
    return m.o(y).mT.unflatten(2, x.shape[2:])


def _gated(m, x):
    gate, up = m.a(x.movedim(1, -1)).chunk(2, -1)
    return m.b(F.silu(gate) * up).permute(0, 3, 1, 2)


def _tied(c, w):
    block = Net(lambda m, x: m.a(x).tanh() + m.b(x.sigmoid()), a=conv(w, w), b=conv(w, w))
    block.b.weight = block.a.weight
    return _around(block, c, w)


#: Each makes a block from `c` channels to `c` channels, on 4 × 4 images, that is `w` wide inside.
#: Both are multiples of 8.
REMOVABLE = {
    "batch norm": lambda c, w: _around(nn.Sequential(nn.BatchNorm2d(w), nn.ReLU6(True)), c, w),
    "group norm": lambda c, w: _around(nn.GroupNorm(4, w), c, w),
    "instance norm": lambda c, w: _around(nn.InstanceNorm2d(w, affine=True), c, w),
    "prelu": lambda c, w: _around(nn.PReLU(w), c, w),
    "shortcut": lambda c, w: Net(
        lambda m, x: x + m.drop(m.body(x) * m.scale),
        body=_around(nn.GELU(), c, w),
        scale=vector(c, 1, 1),
        drop=StochasticDepth(0.1, "row"),
    ),
    "product": lambda c, w: _forked(lambda a, b: a.sigmoid() * b, c, w, w, w),
    "concatenation": lambda c, w: _forked(lambda *x: torch.cat(x, -3), c, w, 8, w + 8),
    "repeated part": lambda c, w: _forked(
        lambda a, b: torch.cat([a, b, -a], 1), c, w, 8, 2 * w + 8
    ),
    "stack": lambda c, w: _forked(lambda *x: torch.stack(x, 1).mean(1), c, w, w, w),
    "sum of parts": lambda c, w: Net(
        lambda m, x: m.d(torch.cat([m.a(x), m.b(x)], 1) + m.c(x)),
        a=conv(c, w),
        b=conv(c, 8),
        c=conv(c, w + 8),
        d=conv(w + 8, c),
    ),
    "halves": lambda c, w: Net(
        lambda m, x: sum(f(half) for f, half in zip(m.b, m.a(x).chunk(2, 1), strict=True)),
        a=conv(c, w),
        b=nn.ModuleList([conv(w // 2, c), conv(w // 2, c)]),
    ),
    "written view": lambda c, w: _forked(_added_to_a_half, c, w, w // 2, w),
    "glu": lambda c, w: _around(nn.GLU(1), c, 2 * w, w),
    "gated mlp": lambda c, w: Net(_gated, a=nn.Linear(c, 2 * w), b=nn.Linear(w, c)),
    "depthwise": lambda c, w: _around(conv(w, w, 3, groups=w), c, w),
    "multiplier": lambda c, w: _around(conv(w, 2 * w, 3, groups=w, bias=False), c, w, 2 * w),
    "grouped": lambda c, w: _around(conv(w, 16, 3, groups=2), c, w, 16),
    "transposed": lambda c, w: _around(
        nn.Sequential(nn.MaxPool2d(2), nn.ConvTranspose2d(w, 8, 2, 2)), c, w, 8
    ),
    "grouped transposed": lambda c, w: _around(nn.ConvTranspose2d(w, 24, 1, groups=2), c, w, 24),
    "squeeze and excitation": lambda c, w: _around(SqueezeExcitation(w, 8), c, w),
    "upsampling": lambda c, w: _around(
        nn.Sequential(nn.AvgPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")), c, w
    ),
    "padding": lambda c, w: _around(
        nn.Sequential(nn.ConstantPad2d(1, 0.5), nn.ReflectionPad2d(1), nn.AvgPool2d(2)), c, w
    ),
    "padded channels": lambda c, w: _around(lambda x: F.pad(x, (0, 0, 0, 0, 1, 2)), c, w, w + 3),
    "pixel shuffle": lambda c, w: _around(
        nn.Sequential(nn.PixelShuffle(2), nn.MaxPool2d(2)), c, 4 * w, w
    ),
    "channel shuffle": lambda c, w: _around(_shuffled, c, w),
    "flatten": lambda c, w: Net(
        lambda m, x: x * m.b(m.a(x).reshape(len(x), -1))[:, :, None, None],
        a=conv(c, w),
        b=nn.Linear(16 * w, c),
    ),
    "called twice": lambda c, w: _around(Net(lambda m, x: m.a(m.a(x).relu()), a=conv(w, w)), c, w),
    "tied weights": _tied,
    "eager attention": lambda c, w: _attention_block(c, 2, is_fused=False),
    "grouped queries": lambda c, w: _attention_block(c, w // 4, is_fused=True),
    "fused qkv": lambda c, w: Net(_fused_attention, qkv=nn.Linear(c, 6 * w), o=nn.Linear(2 * w, c)),
}
#: As `REMOVABLE`, but the `w` channels must all stay, for the given cause.
KEPT = {
    "layer norm": ("statistics", lambda c, w: _around(nn.GroupNorm(1, w), c, w)),
    "softmax": ("statistics", lambda c, w: _around(nn.Softmax(1), c, w)),
    "sorting": ("unknown", lambda c, w: _around(lambda x: x.sort(1)[0], c, w)),
    "constant": ("fixed", lambda c, w: _around(lambda x: x + torch.arange(w).view(w, 1, 1), c, w)),
    "fixed view": ("size", lambda c, w: _around(lambda x: x.view(-1, w, 4, 4), c, w)),
    "fixed slice": ("size", lambda c, w: _around(lambda x: x[:, :4], c, w, 4)),
    "fixed shuffle": ("size", lambda c, w: _around(lambda x: _shuffled(x, w // 2), c, w)),
    "fixed groups": ("size", lambda c, w: _around(lambda x: F.group_norm(x, 2), c, w)),
    "width as a factor": ("size", lambda c, w: _around(lambda x: x / x.shape[1], c, w)),
}
POOL = REMOVABLE | {name: make for name, (_, make) in KEPT.items()}
BLOCKS = 4


def random_network(seed):
    """Successive seeds go through the whole pool, in another order each time."""
    per_round = -(-len(POOL) // BLOCKS)
    order = random.Random(seed // per_round).sample(list(POOL), len(POOL))
    names = (order * 2)[seed % per_round * BLOCKS :][:BLOCKS]
    draw = random.Random(seed)
    torch.manual_seed(seed)
    c = draw.choice([8, 16, 24])
    blocks = {name: POOL[name](c, draw.choice([8, 16])) for name in names}
    model = nn.Sequential(conv(3, c))
    for name, block in (*blocks.items(), ("head", conv(c, 5))):
        model.add_module(name.replace(" ", "_"), block)
    return as_if_trained(model)


@torch.no_grad()
def as_if_trained(model):
    """Give norms and biases values of their own, since their first ones would hide mistakes."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("running_mean") or (
            tensor.requires_grad and tensor.min() == tensor.max()
        ):
            tensor.add_(torch.rand_like(tensor) * 0.2 + 0.01)
    return model.eval()


def counted_flops(model, example):
    """PyTorch's count for one example, without attention's products, which have no weight."""
    with FlopCounterMode(display=False) as counter:
        model(example)
    counts = {str(op): flops for op, flops in counter.get_flop_counts()["Global"].items()}
    return sum(counts.get(f"aten.{op}", 0) for op in ("convolution", "mm", "addmm")) / len(example)
