"""The groups that the graph finds, against ones worked out by hand."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import sparsetrain as st
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.structure.removal import kept_indices, removed_units, unit_masks
from sparsetrain.sparsity.structure.tracing import trace_groups
from tests.support.random_networks import KEPT, REMOVABLE, Net, conv, vector

IMAGES, ROWS = torch.zeros(2, 8, 4, 4), torch.zeros(2, 4)


def members(group):
    return {(member.tensor, member.axis, member.role) for member in group.members}


def sizes(graph):
    return {group.name: group.size for group in graph.removable()}


def flags(size, *chosen):
    return torch.isin(torch.arange(size), torch.tensor(chosen))


def mlp(middle):
    return nn.Sequential(nn.Linear(4, 6), middle, nn.Linear(6, 2))


def test_members_have_their_roles_and_a_channel_owns_its_flattened_columns():
    layers = conv(8, 3), nn.BatchNorm2d(3), nn.PReLU(3), nn.Flatten(), nn.Linear(48, 2)
    graph = trace_groups(nn.Sequential(*layers), IMAGES)
    assert members(graph.groups["0.weight"]) == {
        ("0.weight", 0, "writer"),
        ("0.bias", 0, "shift"),
        ("1.weight", 0, "scale"),
        ("1.bias", 0, "shift"),
        ("1.running_mean", 0, "statistic"),
        ("1.running_var", 0, "statistic"),
        ("2.weight", 0, "other"),
        ("4.weight", 1, "reader"),
    }
    columns = kept_indices(graph, {"0.weight": flags(3, 1)})["4.weight"][1]
    assert columns.tolist() == [True] * 16 + [False] * 16 + [True] * 16
    assert graph.groups["4.weight"].kept.cause == "output"


def test_every_block_of_the_pool_can_lose_units_in_all_its_layers():
    blocks = [make(8, 16) for make in REMOVABLE.values()]
    graph = trace_groups(nn.Sequential(conv(8, 8), *blocks, conv(8, 2)), IMAGES)
    kept = [name for name, group in graph.groups.items() if group.kept]
    assert kept == [f"{len(blocks) + 1}.weight"]


@pytest.mark.parametrize("name", KEPT)
def test_a_group_that_must_stay_says_why_and_holds_back_no_other(name):
    cause, make = KEPT[name]
    graph = trace_groups(nn.Sequential(conv(8, 8), make(8, 16), conv(8, 2)), IMAGES)
    reason = graph.groups["1.0.weight"].kept
    assert (reason.cause, reason.module) == (cause, "1.1")
    assert sizes(graph) == {"0.weight": 8, "1.2.weight": 8}


def test_an_unknown_operation_is_named():
    graph = trace_groups(mlp(Net(lambda _, x: x.sort()[0])), ROWS)
    assert "sort in '1'" in str(graph.groups["0.weight"].kept)


def test_a_layer_with_a_computed_weight_keeps_its_inputs():
    model = mlp(nn.ReLU())
    nn.utils.parametrizations.weight_norm(model[2])
    assert "weight_norm" in str(trace_groups(model, ROWS).groups["0.weight"].kept)


def test_a_hand_written_norm_is_known_by_what_it_does():
    def norm(m, x):
        centred = x - x.mean(-1, keepdim=True)
        return (
            m.p * (centred / (centred.square().mean(-1, True) + 1e-5).sqrt()) + m.q
        ).relu() * m.r

    model = mlp(Net(norm, p=vector(6), q=vector(6), r=vector(6)))
    group = trace_groups(model, ROWS).groups["0.weight"]
    found = {m.tensor: (m.role, m.in_norm) for m in group.members if m.tensor.startswith("1")}
    assert found == {"1.p": ("scale", True), "1.q": ("shift", True), "1.r": ("scale", False)}
    assert group.kept.cause == "statistics"


def test_the_groups_of_a_convolution_lose_equally_many():
    graph = trace_groups(nn.Sequential(conv(8, 8), conv(8, 4, groups=2)), IMAGES)
    assert graph.groups["0.weight"].parts.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    masks = unit_masks(graph, {"0.weight": flags(8, 0, 1, 7)})
    assert masks["1.weight"].flatten(1).int().tolist() == [[0, 0, 1, 1]] * 2 + [[1, 1, 1, 0]] * 2
    removed = removed_units(graph, {"1.weight": masks["1.weight"]})
    assert torch.equal(removed["0.weight"], flags(8, 0, 7))


def test_keys_go_with_the_last_of_their_query_heads():
    graph = trace_groups(REMOVABLE["eager attention"](8, 8), IMAGES)
    (group,) = graph.removable()
    assert (group.kind, group.parts.tolist()) == ("head", [[0, 1, 2, 3], [4, 5, 6, 7]])
    some, row = (kept_indices(graph, {group.name: flags(8, *n)}) for n in ((0, 5), range(4)))
    assert set(some) == {"q.weight", "q.bias", "slopes", "o.weight"}
    assert row["k.weight"][0].tolist() == row["v.bias"][0].tolist() == [False] * 4 + [True] * 4


def test_only_whole_key_groups_go_if_the_code_fixes_the_queries_for_each_key():
    def attend(m, x):
        q, k = (f(x).unflatten(-1, (-1, 2)).transpose(1, 2) for f in (m.q, m.k))
        k = k.repeat_interleave(3, 1)
        return m.o(F.scaled_dot_product_attention(q, k, k).transpose(1, 2).flatten(2))

    model = Net(attend, q=nn.Linear(4, 24), k=nn.Linear(4, 8), o=nn.Linear(24, 4))
    assert sizes(trace_groups(model, torch.zeros(2, 5, 4))) == {"q.weight": 4}


@pytest.mark.parametrize(("middle", "goes"), [(nn.ReLU(), True), (nn.Sigmoid(), False)])
def test_a_zero_row_goes_only_if_it_reaches_its_readers_as_zero(middle, goes):
    rows = ~flags(6, 2)
    masks = {"0.weight": rows[:, None].expand(6, 4), "0.bias": rows}
    assert bool(removed_units(trace_groups(mlp(middle), ROWS), masks)) == goes


def test_an_output_inside_any_object_keeps_its_size():
    def run(m, x):
        return torch.distributions.Normal(hidden := m.a(x), 1, validate_args=False), m.b(hidden)

    assert not trace_groups(Net(run, a=nn.Linear(4, 6), b=nn.Linear(6, 2)), ROWS).removable()


def _with_side_head(in_training):
    def run(m, x):
        hidden = m.a(x)
        return m.b(hidden) + (in_training(m, hidden) if m.training else 0)

    return Net(run, a=nn.Linear(4, 6), b=nn.Linear(6, 2), side=nn.Linear(6, 2))


def test_a_layer_that_runs_only_in_train_mode_is_a_reader():
    graph = trace_groups(_with_side_head(lambda m, x: m.side(x)).eval(), ROWS)
    assert ("side.weight", 1, "reader") in members(graph.groups["a.weight"])
    assert sizes(graph) == {"a.weight": 6}


def test_units_stay_where_a_branch_for_train_mode_cannot_be_seen():
    model = _with_side_head(lambda m, x: m.side(x) if torch.rand(()) < 0.5 else 0)
    assert "train mode" in str(trace_groups(model, ROWS).groups["a.weight"].kept)


def test_a_model_that_loops_on_its_data_is_refused_with_the_line():
    with pytest.raises(UsageError, match=r"test_groups.py:\d+ \(it branches on the values"):
        trace_groups(mlp(Net(lambda _, x: sum(x for row in x.flatten() if row > 0) + x)), ROWS)


def test_a_masked_compiled_bf16_model_has_the_same_groups_and_is_left_as_it_was():
    noisy = Net(lambda _, x: x + 0 * random.random() * torch.rand(()))
    model = mlp(nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), noisy)).bfloat16()
    expected = members(trace_groups(model, ROWS).groups["0.weight"])
    st.sparsify(model, None, st.methods.dpf(0.5, end=0))
    model[1][1].eval()
    model[2] = torch.compile(model[2])

    def state():
        modes = [module.training for module in model.modules()]
        return copy.deepcopy(model.state_dict()), torch.get_rng_state(), modes

    before, drawn = state(), random.getstate()
    assert members(trace_groups(torch.compile(model), ROWS).groups["0.weight"]) == expected
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert random.getstate() == drawn


def test_an_adapter_goes_with_its_layer_and_its_rank_is_no_group():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=3, target_modules=["0", "2"])
    (group,) = trace_groups(peft.get_peft_model(mlp(nn.ReLU()), config), ROWS).removable()
    short = {(name.removeprefix("base_model.model."), axis) for name, axis, _ in members(group)}
    assert {("0.lora_B.default.weight", 0), ("2.lora_A.default.weight", 1)} < short


def test_a_view_is_checked_even_if_the_next_layer_gets_the_right_width():
    # The trial leaves 4 of the 6 rows of 3 channels, and those 12 also fit a view as 6 rows.
    shuffle = Net(lambda _, x: x.view(2, 6, -1).mT.flatten(1))
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 18), shuffle, nn.Linear(18, 2))
    assert trace_groups(model, ROWS).groups["1.weight"].kept.cause == "size"


def test_an_offloaded_model_with_a_tensor_as_attribute_is_traced():
    accelerate = pytest.importorskip("accelerate")
    model = mlp(Net(lambda m, x: x * m.factor, factor=torch.ones(1)))
    assert sizes(trace_groups(accelerate.cpu_offload(model, "cpu"), ROWS)) == {"0.weight": 6}
