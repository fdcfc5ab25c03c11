"""The channel and head patterns: scores, budgets, constraints, selections and figures."""

import copy
import itertools
import math
import random

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import sparsetrain as st
from sparsetrain import deploy
from sparsetrain.sparsity.engine.first_masks import first_masks
from sparsetrain.sparsity.parts import scores, unit_view
from sparsetrain.sparsity.parts.patterns import Units, as_pattern
from sparsetrain.sparsity.parts.targeting import find_targets
from sparsetrain.sparsity.parts.unit_budgets import choose_units
from sparsetrain.sparsity.parts.unit_groups import UnitGroups
from sparsetrain.sparsity.parts.unit_selection import select_units
from sparsetrain.sparsity.structure.groups import Graph, Group
from tests.support import TOY, run
from tests.support.run_files import stages, tensors

IMAGES = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
TOKENS = torch.arange(12).view(2, 6)


def chain(*widths):
    torch.manual_seed(0)
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.Tanh())][:-1])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16))
        self.block = nn.Sequential(
            nn.Conv2d(16, 24, 3, padding=1), nn.Sigmoid(), nn.Conv2d(24, 16, 1)
        )
        self.head = nn.Linear(16, 5)

    def forward(self, images):
        stream = self.stem(images)
        return self.head((stream + self.block(stream)).mean((2, 3)))


def widths(sparsifier):
    return [group.kept for group in sparsifier.report().groups if group.spared is None]


def by_channel(sparsity=0.5, budget=None, **options):
    return st.methods.magnitude(sparsity, budget, **{"pattern": "channel", **options})


def scores_of(model, score, **context):
    targets = find_targets(model, by_channel(), None, (), torch.ones(2, 2))
    given = st.parts.Network(model, {}, {}, **context)
    network = first_masks(given, by_channel(0), targets).network
    return unit_view.unit_scores(score, unit_view.by_units(network))["0.weight"].tolist()


def test_group_magnitude_by_hand():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
    model[0].weight.data = torch.tensor([[3.0, 4.0], [1.0, 0.0]])
    model[0].bias.data = model[1].bias.data = torch.tensor([100.0, 0.0])
    model[1].weight.data = torch.tensor([1.0, 2.0])
    model[2].weight.data = torch.tensor([[0.0, 6.0]])
    assert scores_of(model, scores.magnitude) == pytest.approx([0.776, 1.224], abs=1e-3)
    masks = st.sparsify(model, None, by_channel(), example=torch.ones(2, 2)).masks
    assert {name: mask.tolist() for name, mask in masks.items()} == {
        "0.weight": [[False, False], [True, True]],
        "2.weight": [[False, True]],
        **dict.fromkeys(("0.bias", "1.weight", "1.bias"), [False, True]),  # noqa: RUF024
    }


def test_taylor_by_hand_and_a_score_of_ones_own():
    """The first row's weights are (1, -2) and its gradient (3, 1), which gives 5 and not 1."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    model[0].weight.data = torch.tensor([[1.0, -2.0], [1.0, 0.0]])
    model[1].weight.data = torch.tensor([[0.0, 1.0]])

    def loss(model):
        return (model[0].weight * torch.tensor([3.0, 1.0])).sum()

    assert scores_of(model, scores.taylor, loss=loss) == [5 / 4, 3 / 4]
    absolute = scores_of(model, lambda network: {n: w.abs() for n, w in network.weights.items()})
    assert absolute == pytest.approx([3 / 2.5, 2 / 2.5])
    with pytest.raises(st.UsageError, match="taylor score needs loss="):
        st.sparsify(model, None, by_channel(score="taylor"))


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (by_channel(0.25), [12, 30]),
        (by_channel(0.25, pattern="channel8"), [8, 32]),
        (by_channel(0.999), [1, 1]),
        (by_channel(0.5, {"first": 0.75}), [4, 20]),
        # ERK gives the writers densities of 1 and 0.45, and 16 : 18 is scaled to 28 units.
        (by_channel(0.5, "erk"), [13, 15]),
        (st.methods.random(0.5, pattern="channel"), [8, 20]),
        (st.methods.synflow(0.5, pattern="channel", iterations=3), [8, 20]),
    ],
)
def test_widths(method, expected):
    sparsifier = st.sparsify(chain(4, 16, 40, 3), None, method, example=torch.ones(2, 4))
    assert widths(sparsifier) == expected


def test_a_global_ranking_compares_units_with_their_own_group():
    model = chain(4, 4, 4, 3)
    for layer in model[::2]:
        nn.init.ones_(layer.weight)
    model[0].weight.data *= torch.tensor([[100.0], [1.0], [2.0], [3.0]])
    sparsifier = st.sparsify(model, None, by_channel(0.375, "global"))
    assert widths(sparsifier) == [1, 4]
    assert sparsifier.report().unit_sparsity == 0.375


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({}, {"stem.0.weight": 8, "block.0.weight": 12}),
        ({"exclude": "last"}, {"stem.0.weight": 8, "block.0.weight": 12}),
        ({"exclude": "block.2"}, {"block.0.weight": 12}),
        ({"include": "block"}, {"block.0.weight": 12}),
        ({"include": "block.2"}, {"stem.0.weight": 8}),
    ],
)
def test_include_and_exclude_mean_a_layers_outputs(selection, expected):
    report = st.sparsify(Residual(), None, by_channel(), example=IMAGES, **selection).report()
    assert {g.name: g.kept for g in report.groups if g.kept < g.total} == expected
    assert "since they are outputs of the model: head.weight" in str(report)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (by_channel(), {"include": "head"}, "outputs of the model"),
        (by_channel(), {"exclude": ["stem", "block"]}, "No channels can be pruned"),
        (by_channel(), {"example": None}, 'needs example=.*pattern="rows"'),
        (by_channel(pattern="head"), {}, "nothing to prune"),
        (by_channel(0.1, pattern="channel8"), {}, "no group would lose a unit"),
        (by_channel(0.5, {"last": 0.5}), {}, "writes no units"),
        (by_channel(0.9999, "flops"), {}, "cannot be removed"),
    ],
)
def test_what_prunes_nothing_is_refused(method, options, message):
    model = Residual()
    with pytest.raises(st.UsageError, match=message):
        st.sparsify(model, None, method, **{"example": IMAGES, **options})
    assert type(model.head) is nn.Linear


def test_a_plain_chain_needs_no_example():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 2))
    masks = st.sparsify(model, None, by_channel()).masks
    assert torch.equal(masks["3.weight"][0], masks["0.bias"].repeat_interleave(9))


@pytest.mark.parametrize("budget", ["uniform", "flops"])
def test_the_figures_are_those_of_the_shrunk_model(budget):
    model = Residual().eval()
    report = st.sparsify(model, None, by_channel(0.5, budget), example=IMAGES).report()
    small = deploy.shrink(model, IMAGES)
    with FlopCounterMode(display=False) as counter:
        torch.testing.assert_close(small(IMAGES), st.bake(model)(IMAGES).detach())
    assert counter.get_total_flops() / len(IMAGES) == report.flops + report.dense_flops
    assert report.shrunk_parameters == sum(p.numel() for p in small.parameters())
    if budget == "flops":
        assert report.flops / report.dense_flops == pytest.approx(0.5, abs=0.03)


def test_units_that_a_norm_counts_are_pruned_only_if_there_are_no_others():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 6), nn.Linear(6, 2))
    assert widths(st.sparsify(copy.deepcopy(model), None, by_channel())) == [3]
    with pytest.warns(st.SparsetrainWarning, match="shrink cannot remove them"):
        report = st.sparsify(model[:3], None, by_channel()).report(torch.ones(2, 4))
    assert (report.unit_sparsity, report.flops) == (0.5, report.dense_flops)


@pytest.mark.slow
def test_resnet18_at_half_width():
    model = torchvision.models.resnet18()
    sparsifier = st.sparsify(model, None, by_channel(), example=torch.ones(2, 3, 32, 32))
    assert sparsifier.report().shrunk_parameters == 3_055_880


def test_heads_and_mlps_go_gradually_and_resume():
    def start():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=20, **sizes, **heads)
        )
        optimizer = torch.optim.AdamW(model.parameters())
        method = st.methods.gmp(0.625, pattern="channel+head", start=0, end=4, interval=1)
        return model, optimizer, st.sparsify(model, optimizer, method, example=TOKENS)

    def train(model, optimizer, _, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()

    whole, resumed = start(), start()
    train(*whole, 2)
    for part, saved in zip(resumed, whole, strict=True):
        part.load_state_dict(copy.deepcopy(saved.state_dict()))
    train(*whole, 3)
    train(*resumed, 3)
    assert widths(whole[2]) == [3, 9]
    torch.testing.assert_close(resumed[0].state_dict(), whole[0].state_dict())


def test_a_scheduler_can_bring_its_own_scores_of_units():
    class Last(st.parts.PruningScheduler):
        pattern, sees_rows = Units(), True

        def update(self, network, amount):
            ranks = {name: torch.arange(size[0]).float() for name, size in network.sizes.items()}
            return choose_units(network, ranks, by_channel().budgets[0], 0.5)

    masks = st.sparsify(chain(3, 4, 2), None, st.parts.Method(Last(st.parts.Once()))).masks
    assert masks["0.bias"].tolist() == masks["2.weight"][0].tolist() == [False, False, True, True]


@pytest.mark.parametrize("seed", range(40))
def test_a_selection_meets_the_constraints_and_is_the_nearest_that_does(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    groups = {}
    for name in "abc"[: draw.choice([1, 3])]:
        parts, width = draw.randint(1, 4), draw.randint(2, 9)
        places = torch.randperm(parts * width).view(parts, width)
        groups[name] = Group(name, "channel", parts * width, (), places, draw.random() < 0.5)
    units = UnitGroups(Graph(groups), groups, multiple=draw.choice([1, 1, 2, 4]))
    ranks = {name: torch.rand(group.size) for name, group in groups.items()}
    everything = {name: own >= 0 for name, own in ranks.items()}
    count = draw.randint(0, sum(map(len, ranks.values())))
    for name, kept in select_units(units, ranks, everything, count).items():
        group = groups[name]
        in_parts = kept[group.parts].sum(1)
        assert len(set(in_parts[in_parts > 0].tolist())) == 1
        assert in_parts.all() or group.parts_can_go
        assert kept.all() or kept.sum() % units.multiple == 0
        for own, flags in zip(ranks[name][group.parts], kept[group.parts], strict=True):
            assert own.where(flags, math.inf).min() > own.where(~flags, -1).max()
        if len(groups) == 1:
            parts, width = group.parts.shape
            numbers = range(1 if group.parts_can_go else parts, parts + 1)
            sizes = {number * each for number in numbers for each in range(1, width + 1)}
            allowed = {size for size in sizes if size % units.multiple == 0} | {group.size}
            assert abs(kept.sum() - count) == min(abs(size - count) for size in allowed)


def test_names():
    assert as_pattern("head+channel16") == as_pattern("channel16+head")
    assert as_pattern("channel16+head") == Units(("channel", "head"), 16)
    with pytest.raises(st.UsageError, match="There is no pattern"):
        as_pattern("channel0")


SMALL = (*TOY, "model.width=0.1", "method.pattern=channel", "train.steps=2")


def test_a_lottery_and_its_controls_prune_whole_units():
    controls = "lottery.controls=[shuffle,random]"
    run("+exp=lottery", *SMALL, "lottery.rounds=2", "lottery.rate=0.2", controls)
    kept = {}
    for stage in ("round_01", "round_02", "round_02_shuffle", "round_02_random"):
        masks = tensors("out", stage, "masks")
        first, second = kept[stage] = masks["fc1.bias"], masks["fc2.bias"]
        assert torch.equal(masks["fc2.weight"], second[:, None] & first)
        assert torch.equal(masks["fc3.weight"][0], second)
    counts = {stage: [int(flags.sum()) for flags in pair] for stage, pair in kept.items()}
    assert counts["round_01"] == [24, 8]
    assert counts["round_02"] == counts["round_02_shuffle"] == [19, 6]
    assert sum(counts["round_02_random"]) == 25
    assert not torch.equal(kept["round_02"][0], kept["round_02_shuffle"][0])


def test_a_run_records_its_groups_and_a_scan_goes_by_group():
    result = stages(run(*SMALL, "method=magnitude", "method.sparsity=0.5", out="one"))["train"]
    assert [group["kept"] for group in result["groups"][:2]] == [15, 5]
    assert result["unit_sparsity"] == 0.5
    points = stages(run("+exp=sensitivity", *SMALL, "scan.sparsities=[0.01,0.5]"))["dense"]["scan"]
    assert [(point["layer"], point["sparsity"] > 0) for point in points] == list(
        itertools.product(("fc1.weight", "fc2.weight"), (False, True))
    )
