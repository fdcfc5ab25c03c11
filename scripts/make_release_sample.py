"""Store what a release writes, for tests/release to open in every later one.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python scripts/make_release_sample.py SAMPLE.tar.xz

The archive has tiny data, finished and interrupted runs, a sweep, exports, Sparsifier states, and
the stored config of every choice. `index.json` has each run's command and its final results.
"""

import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml
from PIL import Image
from torch import nn

import sparsetrain as st
from sparsetrain import export, run, sweep
from sparsetrain.training.checkpoints import Checkpoints

CONF = Path(st.__file__).parents[1] / "conf"
QUICK = "train.steps=12 train.batch_size=8 train.backend=masked wandb.mode=disabled threads=1"
IMAGES = "data=folder data.root=images data.size=4 data.workers=0"
MLP = f"{IMAGES} model=lenet_300_100 model.width=0.03"
FINISHED = {
    "dense": f"{MLP} data.validation=8",
    "pruned": f"{MLP} method=gmp method.sparsity=0.5",
    "narrow": f"{MLP} method=magnitude method.sparsity=0.4 method.pattern=channel "
    "method.budget=uniform",
    "started": f"{MLP} data.validation=8 start.run=$dense method=magnitude method.sparsity=0.5",
    "refilled": f"{MLP} model.weights=$pruned/stages/train/weights.safetensors",
    "fixed": f"{MLP} method=fixed method.masks=$pruned/stages/train/masks.safetensors",
    "student": f"{MLP} data.validation=8 distill.teacher=$dense",
    "curve": f"+exp=curve {MLP} scan.sparsities=[0.5]",
    "instability": f"+exp=instability {MLP}",
    "idle": f"{MLP} train.score_examples=4",
}
GPT = "model=gpt model.features=4 model.heads=1 model.layers=1"
INTERRUPTED = {
    "lottery": f"+exp=lottery {MLP} lottery.rounds=2",
    "channels": f"{IMAGES} model=resnet20 model.depth=8 model.width=0.25 method=gmp "
    "method.pattern=channel method.sparsity=0.5",
    "averaged": f"{MLP} optim=adamw train.weight_average=0.9 train.mixup=0.2",
    "unsplit": "data._target_=my_data.unsplit model.width=0.03",
    "text": f"data=text data.train=text.txt data.length=16 {GPT} method=gmp method.sparsity=0.5",
    "llama": "data=text data.train=text.txt data.length=16 data.tokenizer=bytes model=hf "
    "model.name=llama model.pretrained=false method=gmp method.sparsity=0.5",
}
LLAMA = {
    "model_type": "llama",
    "vocab_size": 260,
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "tie_word_embeddings": False,
}
MY_DATA = """import torch


def unsplit():
    inputs = torch.arange(360.0).reshape(60, 6).square().sin()
    return {"train": torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long())}
"""


class Killed(BaseException):
    pass


def write_data() -> None:
    generator = np.random.default_rng(0)
    for split, count in (("train", 16), ("val", 8)):
        for shade, name in enumerate(("dark", "light")):
            Path("images", split, name).mkdir(parents=True)
            for number in range(count):
                pixels = generator.integers(0, 160, (4, 4, 3)) + 90 * shade
                Image.fromarray(pixels.astype("uint8")).save(f"images/{split}/{name}/{number}.png")
    Path("text.txt").write_text(" ".join(map(str, generator.integers(0, 10**6, 300))))
    Path("llama").mkdir()
    Path("llama/config.json").write_text(json.dumps(LLAMA))
    Path("my_data.py").write_text(MY_DATA)
    sys.path.insert(0, ".")


def choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def finished(words: list[str]) -> dict[str, object] | None:
    """Run a command. A release refuses those that need what it does not have yet."""
    before = set(Path().glob("results/runs/*"))
    if run.main(words):
        return None
    (folder,) = set(Path().glob("results/runs/*")) - before
    stages = json.loads((folder / "summary.json").read_text())["stages"]
    results = {s["name"]: [s["sparsity"], s["test_loss"]] for s in stages}
    return {"command": words, "folder": str(folder), "results": results}


def interrupt(words: list[str], at_checkpoint: int) -> None:
    save, steps = Checkpoints.save, []

    def save_and_die(checkpoints: Checkpoints, step: int, state: dict[str, object]) -> None:
        save(checkpoints, step, state)
        steps.append(step)
        if len(steps) == at_checkpoint:
            raise Killed

    with mock.patch.object(Checkpoints, "save", save_and_die), suppress(Killed):
        run.main([*words, "checkpoint.every=7it"])
    assert len(steps) == at_checkpoint, words


def make_runs() -> dict[str, dict[str, object]]:
    runs: dict[str, dict[str, object]] = {}
    methods = {name: f"{MLP} method={name}" for name in choices("method")}
    interrupted = {f"interrupted {name}": line for name, line in (INTERRUPTED | methods).items()}
    for name, line in (FINISHED | interrupted).items():
        for source in ("dense", "pruned"):
            line = line.replace(f"${source}", str(runs.get(source, {}).get("folder")))
        words = f"{line} {QUICK}".split()
        if (entry := finished(words)) is None:
            continue
        runs[name] = entry
        if name in interrupted:
            shutil.rmtree(str(entry["folder"]))
            interrupt(words, 2 if "lottery" in name else 1)
    return runs


def stored_sections() -> list[list[object]]:
    """For each choice of each group, the section that a run would store."""
    needed = {"torch": "optim.name=RMSprop", "hf": "model.name=x", "timm": "model.name=x"}
    needed["torchvision"] = "model.name=alexnet"
    found: list[list[object]] = []
    for group in ("data", "model", "task", "method", "optim", "schedule", "+exp"):
        for name in choices(group.lstrip("+")):
            with redirect_stdout(io.StringIO()) as shown:
                words = [f"{group}={name}", *needed.get(name, "").split()]
                assert run.main([*words, "--cfg", "job"]) == 0
            found.append([words, yaml.safe_load(shown.getvalue())])
    return found


def sparsifier_states() -> dict[str, dict[str, object]]:
    """Each method's three states after 8 steps, and its weights after 8 more."""
    states = {}
    for name in ("gmp", "rigl", "set", "snfs", "acdc", "topkast", "movement", "str", "static"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
        method = getattr(st.methods, name)(*(() if name == "str" else (0.5,)))
        sparsifier = st.sparsify(model, optimizer, method, total_steps=20)
        for step in range(16):
            if step == 8:
                parts = {"model": model, "optimizer": optimizer, "sparsifier": sparsifier}
                torch.save({key: part.state_dict() for key, part in parts.items()}, f"{name}.pt")
            optimizer.zero_grad()
            model(torch.arange(32.0).reshape(4, 8).add(step).sin()).sub(
                1
            ).square().mean().backward()
            optimizer.step()
        states[name] = torch.load(f"{name}.pt") | {"later": st.bake(model).state_dict()}
        Path(f"{name}.pt").unlink()
    return states


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uname = member.gname = ""
    return member


def main() -> None:
    archive = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = cache
        sys.dont_write_bytecode = True
        write_data()
        runs = make_runs()
        for page in (*Path().glob("results/runs/*/*.html"), *Path().glob("results/runs/*/*.png")):
            page.unlink()
        narrow = str(runs["narrow"]["folder"])
        assert export.main([narrow, "--format", "packed", "shrunk", "state_dict"]) == 0
        swept = f"{MLP} {QUICK} method=static,gmp launcher=basic out=sweep".split()
        assert sweep.main([*swept, "seed=0"]) == 0
        torch.save(sparsifier_states(), "states.pt")
        index = {"runs": runs, "sweep": swept, "choices": stored_sections()}
        Path("index.json").write_text(json.dumps(index))
        with tarfile.open(archive, "w:xz") as packed:
            for path in sorted(Path().iterdir()):
                packed.add(path, filter=without_owner)


if __name__ == "__main__":
    main()
