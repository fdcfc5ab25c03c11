"""Peak memory of pruning random bf16 Llamas through the runner, and of exporting them.

Each command runs in a process of its own. Python and the libraries take as much for any model, so
the figure is the growth from the smaller model to the larger, for each byte of checkpoint. The
weights account for 1 of that, and the masks for nearly 0.5. Without --billion, the allocator's
noise moves the figure by some tenths between runs.

A run prunes to 50% on four windows of text, and the export writes the default formats. The peak is
the resident size, mapped files included. docs/results.md has figures that were taken on one thread.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

#: The width, the width of the MLP, the number of blocks and the vocabulary.
SIZES = {
    "small": (512, 1376, 8, 8192),
    "large": (768, 2048, 20, 8192),
    "billion": (2048, 5632, 22, 32000),
}
MAKE = """
import sys, torch, transformers
width, inner, blocks, vocabulary = map(int, sys.argv[2:])
config = transformers.LlamaConfig(
    hidden_size=width, intermediate_size=inner, num_hidden_layers=blocks, vocab_size=vocabulary,
    num_attention_heads=width // 64, num_key_value_heads=4,
)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.save_pretrained(sys.argv[1])
"""
TEXT = "Peak memory is the most that a process ever holds, mapped files included. "


def peak_bytes(*arguments: object) -> int:
    """Run Python with these arguments, and return its peak resident memory."""
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measured(folder: Path, size: str, method: str, length: int) -> tuple[int, int, int]:
    """The checkpoint's size, and the peaks of the run and of its export in all default formats."""
    if not (model := folder / size).exists():
        peak_bytes("-c", MAKE, model, *SIZES[size])
    for name, windows in (("train", 4), ("test", 2)):
        (folder / f"{name}.txt").write_text((f"{name} {TEXT}" * length)[: windows * length])
    with tempfile.TemporaryDirectory(dir=folder) as out:
        run = peak_bytes(
            *("-m", "sparsetrain.run", "+exp=train", "train.epochs=0", f"method={method}"),
            *("method.sparsity=0.5", "model=hf", f"model.name={model}", "data=text"),
            *(f"data.train={folder}/train.txt", f"data.test={folder}/test.txt"),
            *("data.tokenizer=bytes", f"data.length={length}", "device=cpu"),
            *("wandb.mode=disabled", f"out={out}"),
        )
        export = peak_bytes("-m", "sparsetrain.export", out)
    return sum(path.stat().st_size for path in model.glob("*.safetensors")), run, export


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=["wanda", "sparsegpt", "magnitude"])
    parser.add_argument("--length", type=int, default=64, help="the tokens in a window")
    parser.add_argument("--billion", action="store_true", help="take 1.1 billion as the larger")
    arguments = parser.parse_args()
    sizes = ("small", "billion" if arguments.billion else "large")
    print(f"{'':22}{'checkpoint':>12}{'run':>12}{'export':>12}")
    with tempfile.TemporaryDirectory() as folder:
        for method in arguments.methods:
            rows = []
            for size in sizes:
                rows.append(measured(Path(folder), size, method, arguments.length))
                cells = "".join(f"{count / 1e6:9,.0f} MB" for count in rows[-1])
                print(f"{method:11}{size:11}{cells}", flush=True)
            checkpoint, *peaks = (large - small for small, large in zip(*rows, strict=True))
            cells = "".join(f"{peak / checkpoint:12.2f}" for peak in peaks)
            print(f"{method:11}{'growth for each byte':23}{cells}", flush=True)


if __name__ == "__main__":
    main()
