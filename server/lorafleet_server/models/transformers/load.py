"""Loads a base as a `TransformersModel`, in the fastest mode that passes its self-test."""

import logging
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from lorafleet_adapters.modules import EMBEDDING, is_other_modality, unfused
from lorafleet_adapters.refusal import unsupported
from lorafleet_kernels import slow_paths
from lorafleet_kernels.interface import Kernels
from lorafleet_kernels.selftest import AttentionShape
from lorafleet_server.lora.modules import Adaptable, ModuleLayout, Room, SavedModule
from lorafleet_server.models.loading.checkpoint import weight_files
from lorafleet_server.models.spec import BaseFiles, ModelError, ModelSpec
from lorafleet_server.models.transformers import architecture, probes
from lorafleet_server.models.transformers.model import Mode, TransformersModel
from lorafleet_server.models.transformers.parameters import Holder
from lorafleet_server.models.transformers.rows import DoesNotFit
from lorafleet_server.models.transformers.selftest import SelfTest, made_up_tokens
from lorafleet_server.models.transformers.trace import trace_model

log = logging.getLogger(__name__)

_ANY_ATTENTION = (4, 2, 64)  # for the kernels' self-test, if the model has none that is paged


def load_transformers_model(
    base: BaseFiles,
    device: torch.device,
    dtype: torch.dtype,
    kernels_for: Callable[[Sequence[AttentionShape]], Kernels],
) -> TransformersModel:
    """Raises a `ModelError` that names the class if no mode gives the class's own answers."""
    theirs, spec = load_pretrained(base, dtype).to(device), base.spec
    name, holders = type(theirs).__name__, _holders(theirs, spec)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with probes.WideProducts():
                ids = made_up_tokens(spec, device)[0, 0]
                longest = min([spec.longest_context, *probes.position_limits(theirs, ids)])
                in_chunks = probes.continues_in_chunks(theirs, ids)
                # Not first: it lends out copies of weights, and RWKV's first call rescales them.
                test = SelfTest(theirs, spec, holders, dtype, Path(scratch))
                trace = trace_model(theirs, ids, longest)
        except Exception as error:  # any class's code, which may raise anything
            raise ModelError(
                f"{name} is not supported: transformers cannot run it on token ids alone, in "
                f"{str(dtype).removeprefix('torch.')} ({_cause(error)})."
            ) from error
        default = min(spec.default_context, longest)
        spec = replace(spec, default_context=default, longest_context=longest)
        kernels = kernels_for(sorted(trace.attention_shapes) or [_ANY_ATTENTION])
        with torch.no_grad():
            model = TransformersModel(theirs, spec, holders, trace, kernels)
        _choose_mode(model, model.modes(in_chunks), test, name)
        if not test.takes_new_tokens(model):
            layers = model.modules.by_name
            layers[EMBEDDING] = _FixedVocabulary(layers[EMBEDDING], name)
    return model


def _choose_mode(model: TransformersModel, modes: list[Mode], test: SelfTest, name: str) -> None:
    if model.why_not_batched:
        log.info("%s cannot run on one batch: %s.", name, model.why_not_batched)
    for mode in modes:
        model.use(mode)
        try:
            model.state_spec = test.run(model)
        except Exception as error:  # as above
            failure = error
            log.info("%s cannot run %s: %s.", name, _describe(mode, model), _cause(error))
        else:
            way = _describe(mode, model)
            log.info("Running transformers' %s %s, which passed its self-test.", name, way)
            if not mode.batched:
                slow_paths.report("batching", f"{name} runs {way}.")
            return
    hint = "A model that also attends to later tokens, as an encoder does, cannot generate."
    if model.kernels.activation_dtype == torch.float16:
        hint += " If it overflows float16, use another --dtype."
    if model.kernels.integer_products:
        hint += " If 8 bits are too few for it, leave out --quantization."
    raise ModelError(
        f"{name} is not supported: token by token it does not give the answers that transformers "
        f"gives for a whole text ({_cause(failure)}). {hint}"
    ) from failure


def _describe(mode: Mode, model: TransformersModel) -> str:
    pace = ", a token at a time after a prompt's first chunk" if mode.chunk == 1 else ""
    if not mode.batched:
        return "request by request" + (pace if mode.cached else ", with no cache")
    if not model.stateful:
        return "on one batch of all requests"
    kinds = ", ".join(sorted({type(module).__name__ for module in model.stateful}))
    return f"on one batch, with {kinds} request by request{pace}"


def _cause(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0].rstrip(".")
    return text if isinstance(error, DoesNotFit) else f"{type(error).__name__}: {text}"


def load_pretrained(base: BaseFiles, dtype: torch.dtype) -> Any:
    """transformers' class with the checkpoint's weights, on the host."""
    if base.native and base.native.quantisation:
        raise ModelError(
            f"{base.native.quantisation} checkpoints are not supported by --model-impl "
            "transformers. Use --model-impl auto."
        )
    transformers.logging.disable_progress_bar()  # it would garble the log
    config = architecture.read_config(base.folder)
    empty = architecture.build(config)
    try:
        _check_size(empty, base.folder)
        return _from_pretrained(config, base.folder, dtype)
    except ModelError as error:
        name = f"{type(empty).__name__} (model_type {config.get_text_config().model_type})"
        why = base.why_not_native and f" Nor can lorafleet's own decoder: {base.why_not_native}"
        raise ModelError(f"{name} cannot load the checkpoint: {error}.{why}") from error


def _check_size(empty: Any, folder: Path) -> None:
    """Refuses another model's config early, since transformers would make up all that it lacks."""
    wanted = sum(t.numel() for key, t in empty.named_parameters() if not is_other_modality(key))
    stored = 0
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            stored += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    if wanted > 2 * stored:  # a smaller gap is cheap to load, and then gets its tensor named
        raise ModelError(f"it has {stored:,} parameters, but config.json gives {wanted:,}")


def _from_pretrained(config: Any, folder: Path, dtype: torch.dtype) -> Any:
    """Leftover tensors are only logged: checkpoints carry heads for other tasks and for drafts."""
    try:
        model, report = architecture.auto_class(config).from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
        )
    except Exception as error:  # as above
        raise ModelError(_cause(error)) from error
    # transformers fills in such weights at random.
    if mismatched := report["mismatched_keys"]:
        key, saved, wanted = min(mismatched)
        raise ModelError(f"{key} has shape {list(saved)}, but config.json gives {list(wanted)}")
    if missing := sorted(key for key in report["missing_keys"] if not is_other_modality(key)):
        raise ModelError(f"it has no tensor {', '.join(missing[:3])}")
    return model.eval().requires_grad_(False)


def _holders(model: Any, spec: ModelSpec) -> list[Holder]:
    """A base with a native family keeps that family's names, in which fused linears are apart."""
    found, shapes, holders = architecture.spec_of(model), spec.shapes(), []
    for name in found.shapes():
        names = [name] if name in shapes else unfused(name)
        if all(one in shapes for one in names):
            parts = {one: (shapes[one] or [1])[0] for one in names}
            place = architecture.holder(model, found, name)
            holders.append(Holder(*place, parts, name in found.transposed, name in found.linears))
    return holders


@dataclass
class _FixedVocabulary:
    """The embedding of a class that cannot take new tokens."""

    embedding: Adaptable
    architecture: str

    def measure(self, saved: SavedModule) -> ModuleLayout:
        if saved.header.vocab_size:
            what = f"this adapter resizes the vocabulary of {self.architecture}"
            raise unsupported(what, "Train the adapter with the base's tokens.")
        return self.embedding.measure(saved)

    def bind(self, saved: SavedModule, layout: ModuleLayout, room: Room) -> object | None:
        return self.embedding.bind(saved, layout, room)
