"""The one line that makes a model sparse, and the handle that it returns."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from sparsetrain.base import ranks
from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.calibration.batches import Calibration
from sparsetrain.sparsity.engine.first_masks import set_up
from sparsetrain.sparsity.engine.followed_optimizers import label_among
from sparsetrain.sparsity.engine.mask_engine import MaskEngine
from sparsetrain.sparsity.engine.options import Framework, Options
from sparsetrain.sparsity.engine.packed_state import loaded_into, masked_in_loaded
from sparsetrain.sparsity.engine.saved_state import resumed_from
from sparsetrain.sparsity.engine.update_counts import MaskUpdate
from sparsetrain.sparsity.inspection.layer_report import Report
from sparsetrain.sparsity.layers.names import Masks, named_tensors, unwrap
from sparsetrain.sparsity.layers.targets import Globs
from sparsetrain.sparsity.layers.weight_kinds import check_registered_weights
from sparsetrain.sparsity.masking.peft_layers import folding_adapters
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import Loss
from sparsetrain.sparsity.parts.targeting import include_to_resume
from sparsetrain.sparsity.stepping.wrappers import Optimizers, as_optimizers


class Sparsifier:
    """The handle that `st.sparsify` returns, which owns a model's masks.

    It follows the optimizer's steps by itself, so a training loop need not call it. Use it to read
    or set the masks, to report on them, and to save its state. With several ranks, all of them must
    make the same calls.

    Examples:
        >>> model = nn.Linear(10, 10)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> sparsifier = st.sparsify(model, optimizer, st.methods.magnitude(0.9, at=1))
        >>> optimizer.step()
        >>> sparsifier.step, sparsifier.last_update
        (1, MaskUpdate(step=1, pruned=90, grown=0))
    """

    def __init__(self, engine: MaskEngine) -> None:
        self._engine = engine

    @property
    def step(self) -> int:
        """The number of optimizer steps that have been applied.

        A step that a GradScaler skips does not count. With several optimizers, a step counts once
        every one that holds a masked tensor has stepped. If one of them stops stepping, the count
        catches up and goes on without it, with a warning.
        """
        return self._engine.step

    @property
    def last_update(self) -> MaskUpdate | None:
        """The `step` of the latest mask update, and how many weights it `pruned` and had `grown`.

        It is None until the method's schedule has updated the masks. The first masks and
        `set_masks` do not count as updates. An update whose dense gradient is missing or not finite
        waits for the next step, with a warning.
        """
        return self._engine.last_update

    @property
    def masks(self) -> Masks:
        """Copies of the masks by plain name, as bool tensors that are True where kept.

        Writing to a copy changes nothing. Pass it to `set_masks` for that.
        """
        return self._engine.mask_set.copies()

    def set_masks(self, masks: Mapping[str, Tensor]) -> None:
        """Replace the masks of the named tensors, at once.

        An entry that is revived starts from zero, with fresh optimizer state, unless the method
        keeps pruned values. If `backward()` has already run, it learns from the next one. With
        several ranks, rank 0's masks count.

        Args:
            masks: For some or all masked tensors, a bool tensor that is True where kept.

        Raises:
            UsageError: If a name, shape or dtype is wrong, or if the method derives its masks from
                its weights, as `soft_threshold` does.

        Examples:
            >>> model = nn.Linear(4, 1)
            >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
            >>> sparsifier = st.sparsify(model, None, st.methods.magnitude(0.5))
            >>> sparsifier.set_masks({"weight": torch.tensor([[True, True, False, False]])})
            >>> model.weight.tolist()  # The first entry was pruned, so it returns as 0.
            [[0.0, -4.0, 0.0, 0.0]]
        """
        self._engine.set_masks(masks)

    def load_with_masks(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Load a state of the model as exactly the network that was saved, whatever the masks are.

        It takes the masks that were saved with the state. If there are none, it prunes the zeros.

        `model.load_state_dict` differs for a rewind, which is a state that keeps all the present
        weights and more: the present masks then stay. A rewind does bring its masks if a scheduled
        method has taken no step yet, or if the optimizer's state from the same moment is loaded
        too, unless `set_masks` was called since the last step.

        Args:
            state: A state dict of the masked model, or of a stock one.
            strict: As for `model.load_state_dict`.

        Examples:
            >>> model = nn.Linear(4, 1, bias=False)
            >>> sparsifier = st.sparsify(model, None, st.methods.magnitude(0.5))
            >>> sparsifier.load_with_masks({"weight": torch.tensor([[1.0, 2.0, 0.0, 3.0]])})
            >>> sparsifier.masks
            {'weight': tensor([[ True,  True, False,  True]])}
        """
        self._engine.load_with_masks(state, strict)

    def attach(self, optimizer: Optimizers) -> None:
        """Stop following the present optimizers, and follow these instead.

        The masks and the count of steps carry on. Use it when the optimizer is built after
        `st.sparsify`, or is replaced during training.

        An optimizer that was never passed keeps the masks too, with a warning. It drives the
        schedule only if no other was passed. Otherwise its steps do not count, and it is an error
        for it to step twice in a row while mask updates are still to come.

        Args:
            optimizer: One optimizer, several or None.

        Examples:
            >>> model = nn.Linear(10, 10)
            >>> sparsifier = st.sparsify(model, None, st.methods.magnitude(0.5))
            >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            >>> sparsifier.attach(optimizer)
            >>> optimizer.step()
            >>> sparsifier.step
            1
        """
        self._engine.attach(optimizer)

    def remove(self) -> None:
        """Take the masks off the model, and stop following the optimizers.

        The model is a stock module again, with the same parameter objects, which are zero where
        they were pruned. Further training can fill those zeros in. To get a stock copy and leave
        the model masked, use `st.bake`.

        Examples:
            >>> model = nn.Linear(4, 1)
            >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
            >>> sparsifier = st.sparsify(model, None, st.methods.magnitude(0.5))
            >>> sparsifier.remove()
            >>> type(model) is nn.Linear, model.weight.tolist()
            (True, [[0.0, -4.0, 0.0, 3.0]])
        """
        with folding_adapters(self._engine.model):
            self._engine.remove()

    def report(self, example: Any = None) -> Report:
        """Count what each layer keeps. Print the result for a table.

        The effective values count a kept weight only if what it multiplies varies with the input,
        and the output in eval mode depends on the product. The masks alone decide this:

        - A bias starts no path. A fixed table that a layer reads in place of the input does.
        - In a product or gate, a factor with only its bias left lets the other factor through, and
          a factor that is always zero closes the path.
        - Every branch of an activation, maximum or `where` is open, and a condition is a path too.
        - Batch norm acts on each unit alone. The statistics of other norms, of softmax and of
          `F.normalize` are paths, so a unit that feeds only the mean is still connected.

        They are None for recurrence, embeddings, PyTorch's attention, a masked softmax, indices or
        branches that depend on the data, a weight that is not used as a factor, and operators
        without an exact rule, such as `fft`. `analysis.effective_sparsity` then names the cause.

        Args:
            example: An input batch, with which the report also has FLOPs and effective sparsity. By
                default it is the one that `st.sparsify` was given, if any.

        Returns:
            The totals, such as `sparsity` and `flops`, and a row for each layer in `layers`.

        Examples:
            >>> model = nn.Linear(10, 10)
            >>> sparsifier = st.sparsify(model, None, st.methods.magnitude(0.5))
            >>> report = sparsifier.report(example=torch.ones(1, 10))
            >>> report.sparsity, report.flops, report.dense_flops
            (0.5, 100.0, 200.0)
        """
        return self._engine.report(example)

    def state_dict(self) -> dict[str, Any]:
        """Return the count of steps, the masks and the state of the method's schedulers.

        With the model's and the optimizer's state, this is all that an exact resume needs. An
        optimizer that is followed also carries the count and the schedulers' state in its own state
        dict.

        Examples:
            >>> sparsifier = st.sparsify(nn.Linear(10, 10), None, st.methods.magnitude(0.5))
            >>> state = sparsifier.state_dict()
            >>> state["step"], list(state["masks"])
            (0, ['weight'])
        """
        return self._engine.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the count of steps, the masks and the state of the method's schedulers.

        Args:
            state: What `state_dict` returned. The model's and the optimizer's states are loaded
                separately.

        Raises:
            UsageError: If the state is from another method or sparsity, or for other tensors.

        Examples:
            >>> saved = st.sparsify(nn.Linear(10, 10), None, st.methods.random(0.5), seed=1)
            >>> resumed = st.sparsify(nn.Linear(10, 10), None, st.methods.random(0.5), seed=2)
            >>> resumed.load_state_dict(saved.state_dict())
            >>> torch.equal(resumed.masks["weight"], saved.masks["weight"])
            True
        """
        self._engine.load_state_dict(state)


def engine_of(sparsifier: Sparsifier) -> MaskEngine:
    """Return the engine behind a Sparsifier. It is for sparsetrain's own code, not for users."""
    return sparsifier._engine  # noqa: SLF001


def sparsify(
    model: nn.Module,
    optimizer: Optimizers,
    method: Method,
    *,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    include: Globs | None = None,
    exclude: Globs = (),
    seed: int | None = None,
    scaler: GradScaler | None = None,
    loss: Loss | None = None,
    example: Any = None,
    backend: str = "masked",
    process_group: Any = None,
    calibration: Any = None,
    calibration_device: str | torch.device | None = None,
    training_examples: int | None = None,
) -> Sparsifier:
    """Mask `model` by `method`, and keep it masked through every step of `optimizer`.

    The model is changed in place, and the training loop stays as it is. Hooks on the optimizer hold
    pruned weights at zero, and update the masks when the method's schedule says so.

    `total_steps`, `steps_per_epoch`, `scaler`, `loss`, `example` and `training_examples` describe
    your run. A method takes those that it needs, so one call can serve every method.

    Args:
        model: The model, with or without DDP or `torch.compile` around it.
        optimizer: One optimizer, several or None. It may be wrapped, as Accelerate, Lightning,
            Lookahead or SAM wrap one.
        method: A named method such as `st.methods.rigl(0.9)`, or one made from `st.parts`.
        total_steps: The run's length, for schedules given as shares of it.
        steps_per_epoch: The length of an epoch, for schedules given in epochs.
        include: Globs of the tensors or modules to mask. By default, all layers' weights but
            a language model's head, routers and adapters.
        exclude: Globs of those to leave dense. `"first"` and `"last"` name the layers that run
            first and last, as `example`, `torch.fx` or the names of transformers and timm show.
        seed: The seed of random masks. By default, rank 0's `torch.initial_seed()`.
        scaler: Your GradScaler, so that captured gradients are unscaled.
        loss: `loss(model)` gives a scalar to score by, for SNIP, GraSP and `taylor`. For OBD it
            gives one for each example.
        example: An input batch, a tuple of arguments or a mapping of keywords, for SynFlow, pruning
            channels or heads, FLOPs and finding the output layer.
        backend: `"masked"`; `"sparse"` for the sparse kernels of each layer's device; `"auto"` for
            those only where they are known to be faster; or one from `st.register_backend`.
        process_group: The ranks that train this model together. By default, all of them.
        calibration: Batches of the model's inputs, each in a form that `example` takes, for Wanda,
            SparseGPT and the `owl` budget.
        calibration_device: Where to calibrate, one block at a time. The model and its masks stay
            where they are, so it may be larger than that device.
        training_examples: The size of the training set, for variational dropout.

    Returns:
        The handle through which the masks are read, set, saved and removed.

    Raises:
        UsageError: If the arguments do not fit together. The model is then left as it was.

    Examples:
        >>> model = nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 2))
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> sparsifier = st.sparsify(model, optimizer, st.methods.magnitude(0.9), exclude="last")
        >>> model(torch.randn(4, 10)).square().sum().backward()
        >>> optimizer.step()
        >>> list(sparsifier.masks), int(model[0].weight.count_nonzero())
        (['0.weight'], 20)
    """
    options = Options(
        total_steps=total_steps,
        steps_per_epoch=steps_per_epoch,
        include=include,
        exclude=exclude,
        seed=seed,
        scaler=scaler,
        loss=loss,
        example=example,
        backend=backend,
        process_group=process_group,
        calibration=calibration,
        calibration_device=calibration_device,
        training_examples=training_examples,
    )
    return Sparsifier(start_engine(model, optimizer, method, options))


def check_is_method(method: object) -> None:
    if not isinstance(method, Method):
        raise UsageError(f"method must be a Method, such as st.methods.rigl(0.9), not {method!r}.")
    if method.narrows_to is not None:
        raise UsageError(
            "small_dense makes no masks. Build a narrower model with its width(build), and train "
            "that with st.methods.dense()."
        )


def start_engine(
    model: nn.Module,
    optimizer: Optimizers,
    method: Method,
    options: Options,
    framework: Framework | None = None,
) -> MaskEngine:
    """Do the work of `sparsify`. The framework callbacks call this too, with a `framework`."""
    check_is_method(method)
    check_registered_weights(unwrap(model))
    given, device = options.calibration, options.calibration_device
    calibration = None if given is None else Calibration.of(given, device)
    # The engine would keep the batches in memory.
    options = replace(options, calibration=None, calibration_device=None)
    if options.include is None:
        saved = masked_in_loaded(as_optimizers(optimizer), method)
        include = include_to_resume(model, method, options.exclude, options.example, saved)
        options = replace(options, include=include)
    loaded = (loaded_into(o, label_among(MaskEngine, o)) for o in as_optimizers(optimizer))
    packed = next(filter(None, loaded), None if framework is None else framework.inherited)
    resumed = resumed_from(packed, method, named_tensors(model))
    epoch_ends = () if framework is None else framework.epoch_ends
    # Calibrated pruning changes each block before it goes on to the next, so an error half way
    # must put the earlier blocks back.
    undoing = nullcontext() if calibration is None else calibration.undo.on_error()
    with ranks.using(options.process_group), torch.no_grad(), undoing:
        setup = set_up(
            model,
            method,
            timeline=Timeline(options.total_steps, options.steps_per_epoch, epoch_ends),
            include=options.include,
            exclude=options.exclude,
            seed=ranks.from_main(torch.initial_seed()) if options.seed is None else options.seed,
            loss=options.loss,
            example=options.example,
            calibration=calibration,
            training_examples=options.training_examples,
            resumed=resumed,
        )
        return MaskEngine(model, optimizer, method, setup, options, framework, resumed)
