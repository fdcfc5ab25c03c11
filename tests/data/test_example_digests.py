"""An example is recognised by its input alone, and keeps its side of a held-out split."""

import hashlib
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from sparsetrain import data
from sparsetrain.data.digests import digest, digests, row_digests
from sparsetrain.data.holding_out import holding_out_by
from sparsetrain.data.images import file_digests
from tests.support import toy_data
from tests.support.own_problem import NoisyCurves


def digests_of(source, **options):
    return data.from_torch(None, source, **options).test.example_digests().tolist()


def held_out(source, **options):
    return set(data.from_torch(source, **options).test.example_digests().tolist())


def test_a_digest_is_the_sha256_of_the_values_and_their_length():
    expected = hashlib.sha256(bytes([3, 0, 0, 0, 0, 0, 0, 0, 7, 8, 9])).digest()[:8]
    pixels = torch.tensor([[7, 8, 9]], dtype=torch.uint8)
    for value in (pixels, pixels.numpy(), Image.fromarray(pixels.numpy()), bytes([7, 8, 9])):
        assert digest(value) == int.from_bytes(expected, "little", signed=True)
    assert digest(("ab", "c")) != digest(("a", "bc"))


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.bfloat16, torch.float64])
def test_rows_are_digested_as_single_tensors_are(dtype):
    rows = (torch.rand(3, 4, 5) * 2).floor().to(dtype).transpose(0, 2)
    for tensor in (rows, rows[:, 0, 0], rows[:0]):
        assert torch.equal(row_digests(tensor), digests(tensor))


def test_images_in_memory_are_recognised_under_other_labels_and_normalisation():
    split = toy_data().train
    plain = data.dataset.Normalisation([0] * 4, [1] * 4)
    other = data.TensorSplit(split.images.flip(0), split.labels, plain).subset(torch.arange(5))
    assert torch.equal(other.example_digests(), split.example_digests().flip(0)[:5])
    assert len(split.example_digests().unique()) == len(split)


def photos():
    for number, place in enumerate(("train/a/1", "train/a/2", "train/b/3", "test/b/4")):
        (path := Path(f"photos/{place}.png")).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(256, size=(9, 9), dtype="u1")).save(
            path
        )
    return "photos"


def test_a_file_is_recognised_at_any_size_and_under_any_name():
    first = data.folder(photos()).train.example_digests().tolist()
    assert len(set(first)) == 3
    shutil.move("photos/train/a", "photos/train/c")
    shutil.move("photos", "moved")
    for size in (4, 100):
        found = data.folder("moved", size).holding_out(1)
        again = torch.cat([found.train.example_digests(), found.validation.example_digests()])
        assert sorted(again.tolist()) == sorted(first)
    own = ImageFolder("moved/train", transforms.RandomCrop(5))
    assert digests_of(own) == [first[2], *first[:2]]


def test_a_file_is_read_once_until_it_changes(monkeypatch):
    first = data.folder(photos(), 100).train.example_digests()
    Image.new("L", (9, 9), 9).save("photos/train/a/2.png")
    asked, read = [], Path.read_bytes
    monkeypatch.setattr(file_digests.Path, "read_bytes", lambda p: asked.append(p.name) or read(p))
    again = data.folder("photos", 100).train.example_digests()
    assert (first == again).tolist() == [True, False, True]
    assert [name for name in asked if name.endswith(".png")] == ["2.png"]


class Pictures(Dataset):
    def __init__(self, images, transform):
        self.images, self.transform = images, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        return self.transform(image) if self.transform else image, index % 2


def test_an_own_image_is_recognised_under_other_transforms():
    images = torch.rand(6, 1, 8, 8)
    training = Pictures(images, transforms.RandomCrop(4))
    testing = Pictures(images.flip(0), transforms.Resize(5))
    assert digests_of(training) == digests_of(testing)[::-1] == digests(images).tolist()
    assert isinstance(training.transform, transforms.RandomCrop)


def test_a_transform_that_is_not_simply_called_is_left_to_its_dataset():
    class FirstStep(Pictures):
        def __getitem__(self, index):
            return self.transform[0](self.images[index]), index % 2

    images = torch.rand(6, 1, 8, 8)
    rows = FirstStep(images, torch.nn.Sequential(torch.nn.Tanh()))
    assert digests_of(rows) == digests(image.tanh() for image in images).tolist()


def test_random_noise_does_not_tie_a_digest_to_its_position():
    rows, reversed_rows = NoisyCurves(9, 0), NoisyCurves(9, 0)
    reversed_rows.inputs = rows.inputs[::-1]
    assert digests_of(rows) == digests_of(reversed_rows)[::-1]


def test_subsets_and_concatenations_keep_each_examples_digest():
    one, other = TensorDataset(torch.rand(4, 2), torch.rand(4)), NoisyCurves(3, 0)
    other.inputs = other.inputs[:, :2]
    whole = digests_of(one) + digests_of(other)
    tensors = [(torch.tensor(x).float(), torch.tensor(y).float()) for x, y in other]
    assert digests_of(Subset(ConcatDataset([one, Subset(one, [2])]), [4, -2, 0])) == [
        whole[n] for n in (2, 3, 0)
    ]
    assert digests_of(ConcatDataset([tensors, one]))[3:] == whole[:4]


class Drawn(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return torch.tensor([self.draw() + index % 3, 0]), index % 3


@pytest.mark.parametrize("draw", [random.random, random.SystemRandom().random])
def test_examples_that_are_drawn_as_they_are_read_count_as_distinct(draw):
    found = data.from_torch(Drawn(draw), Drawn(draw))
    assert (
        len(torch.cat([found.train.example_digests(), found.test.example_digests()]).unique())
        == 120
    )
    assert held_out(Drawn(draw)) == held_out(Drawn(draw))


def test_a_label_that_comes_first_is_not_taken_for_the_input():
    rows = [(n % 2, torch.rand(3)) for n in range(20)]
    assert len(set(digests_of(rows))) == 20

    def collate(examples):
        return torch.utils.data.default_collate(examples)[::-1]

    assert digests_of(rows, collate=collate) == digests(row[1] for row in rows).tolist()


class Padded(data.Split):
    """A subclass with only the methods that it must have."""

    input_shape, input_kind = (3,), "sentences"

    def __init__(self, texts):
        self.texts = texts

    def __len__(self):
        return len(self.texts)

    def fingerprint(self):
        return str(self.texts)

    def subset(self, indices):
        return Padded([self.texts[index] for index in indices])

    def to(self, device):
        return self

    def batches(self, indices, seed=None):
        for batch in indices:
            tokens = [torch.tensor(self.texts[index]) for index in batch]
            yield torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True), batch


def test_a_users_split_needs_no_method_for_it():
    long, short = Padded([[1, 2, 3], [4], [5]]), Padded([[5], [4]])
    assert long.example_digests().tolist()[:0:-1] == short.example_digests().tolist()
    assert len(long.example_digests().unique()) == 3
    assert long.value_ranges().highest_target.tolist() == [0, 1, 2]


@pytest.mark.parametrize("seed", range(4))
def test_an_example_keeps_its_side_as_the_data_grows_is_shuffled_or_is_relabelled(seed):
    torch.manual_seed(seed)
    inputs = torch.rand(1000, 3)
    small = TensorDataset(inputs[:700], torch.zeros(700))
    large = TensorDataset(torch.cat([inputs, inputs[:300]])[torch.randperm(1300)], torch.ones(1300))
    assert held_out(small) == held_out(large) & set(digests_of(small))
    assert 70 <= len(held_out(large)) <= 130
    assert held_out(large).isdisjoint(data.from_torch(large).train.example_digests().tolist())


def test_however_few_the_examples_nothing_that_was_trained_on_is_later_held_out():
    inputs, trained_on = torch.rand(40, 3), set()
    for count in range(6, 40):
        found = data.from_torch(TensorDataset(inputs[:count], torch.zeros(count)))
        assert len(found.test) > 0
        assert trained_on.isdisjoint(found.test.example_digests().tolist())
        trained_on.update(found.train.example_digests().tolist())


def test_holding_out_by_position_draws_what_stored_runs_were_scored_on():
    rows = TensorDataset(torch.arange(30.0)[:, None], torch.arange(30) % 3)
    with holding_out_by("position"):
        found = data.from_torch(rows)
    assert (found.test.positions.tolist(), found.fingerprint_by_name()) == ([0, 7, 13], "ab5202e8")
