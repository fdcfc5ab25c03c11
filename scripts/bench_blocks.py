"""Time a whole Llama step on the block-sparse kernels, beside the same step in plain PyTorch.

The Llama is transformers', with 4 layers of width 2048, MLPs of 5632 and a vocabulary of 256. It
trains eagerly on random tokens, with float32 weights under bf16 autocast and fused AdamW. The cases
take turns in one process. The script fails if a masked layer did not run on the kernels.
`scripts/check_gpu` runs it as llama:blocks.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from bench_gpu import check_is_new, positive, print_targets, wait_for_turn
from timing import in_turn, median_ratio

import sparsetrain as st
from sparsetrain.cli.statuses import exit_status
from sparsetrain.errors import UsageError
from sparsetrain.kernels.blocks.support import device_obstacle
from sparsetrain.training.hardware import choose_device

VOCABULARY = 256
#: The speed over dense that is wanted at this sparsity, with the default sizes.
JUDGED_SPARSITY, TARGETS = 0.9, {"floor": 1.55, "goal": 1.8}
SIZES = {"width": 2048, "mlp": 5632, "layers": 4, "block": 128, "length": 2048}


def usual_batch_size(device: torch.device) -> int:
    """It must fit beside the other benchmarks of `check_gpu`."""
    memory = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else 0
    return 8 if memory > 70e9 else 4 if memory > 35e9 else 2


def warm_steps(
    arguments: argparse.Namespace, device: torch.device, sparsity: float | None
) -> Callable[[], None]:
    """Return a function that takes one timing's steps. A sparsity of None means plain PyTorch."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=arguments.width,
        intermediate_size=arguments.mlp,
        num_hidden_layers=arguments.layers,
        num_attention_heads=max(1, arguments.width // 128),
        max_position_embeddings=arguments.length,
        use_cache=False,
    )
    torch.manual_seed(0)
    with device:
        model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    sparsifier = None
    if sparsity is not None:
        pattern = f"block{arguments.block}x{arguments.block}"
        method = st.methods.static(sparsity, "uniform", pattern=pattern)
        sparsifier = st.sparsify(model, optimizer, method, backend="sparse")

    def steps() -> None:
        for _ in range(arguments.steps):
            shape = arguments.batch_size, arguments.length
            tokens = torch.randint(VOCABULARY, shape, device=device)
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    steps()
    for layer in [] if sparsifier is None else sparsifier.report().layers:
        if layer.masked and layer.backend != "block":
            raise UsageError(f"{layer.name} ran dense, since {layer.reason}.")
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise UsageError(
            f"At sparsity {sparsity}, the first steps left weights that are not finite."
        )
    return steps


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    device = choose_device(arguments.device)
    if (obstacle := device_obstacle(device)) is not None:
        wait_for_turn(arguments)
        return {"skipped": obstacle}
    arguments.batch_size = arguments.batch_size or usual_batch_size(device)
    names = {None: "dense"} | {share: f"{share:.0%} sparse" for share in arguments.sparsities}
    cases = {name: warm_steps(arguments, device, share) for share, name in names.items()}
    torch.cuda.empty_cache()  # The other benchmarks may need the memory until this one's turn.
    wait_for_turn(arguments)
    times = in_turn(cases, arguments.rounds, warmup=1)
    speeds = {name: median_ratio(times["dense"], taken) for name, taken in times.items()}
    sizes, targets = {key: getattr(arguments, key) for key in SIZES}, []
    if sizes == SIZES and JUDGED_SPARSITY in names:
        name = names[JUDGED_SPARSITY]
        for kind, least in TARGETS.items():
            target, speed = f"{name}: the {kind} of {least}× the dense speed", speeds[name]
            targets.append({"target": target, "ratio": round(speed, 3), "is_met": speed >= least})
    return {
        **sizes,
        "batch_size": arguments.batch_size,
        "ms_per_step": {
            name: round(1000 * statistics.median(taken) / arguments.steps, 3)
            for name, taken in times.items()
        },
        "speed_over_dense": {name: round(speed, 3) for name, speed in speeds.items()},
        "targets": targets,
    }


def report(arguments: argparse.Namespace) -> int:
    check_is_new(arguments.json)
    result = measure(arguments)
    if "skipped" in result:
        print(f"  Nothing was timed, since {result['skipped']}.")
    else:
        print(
            f"A Llama step of width {arguments.width} on {arguments.batch_size} × "
            f"{arguments.length} tokens, with blocks of {arguments.block}, takes:"
        )
        for name, speed in result["speed_over_dense"].items():
            print(
                f"  {name:<22}{result['ms_per_step'][name]:9.2f} ms {speed:6.2f}× the dense speed"
            )
        print_targets(result["targets"])
    if arguments.json:
        arguments.json.write_text(json.dumps(result))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--sparsities", nargs="+", type=float, default=[0.75, JUDGED_SPARSITY])
    for name, usual in SIZES.items():
        parser.add_argument(f"--{name}", type=positive, default=usual, help=f"by default {usual}")
    parser.add_argument("--batch-size", type=positive, help="by default 8, or fewer under 70 GB")
    parser.add_argument("--steps", type=positive, default=10, help="the steps in a timing")
    parser.add_argument("--rounds", type=positive, default=5, help="the timings of each case")
    parser.add_argument("--json", type=Path, help="a new file for the results")
    parser.add_argument("--wait", action="store_true", help="once warm, wait for a line of input")
    arguments = parser.parse_args(argv)
    return exit_status(lambda: report(arguments))


if __name__ == "__main__":
    sys.exit(main())
