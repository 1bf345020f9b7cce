"""What an adapter's config says of each module: whether it is adapted, its rank and its scale."""

import functools
import math
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from lorafleet_adapters import invisible
from lorafleet_adapters.modules import EMBEDDING, HEAD, TINKER_HEAD, canonical
from lorafleet_adapters.reading import fields, mlx
from lorafleet_adapters.reading.fields import LoraFields
from lorafleet_adapters.reading.matching import Matcher

T = TypeVar("T")

_DEFAULT_TARGETS = ["q_proj", "v_proj", "query_key_value"]  # PEFT's, for most architectures


class _PatternTable(Generic[T]):
    """Looks up the value of the first name or pattern that matches a path."""

    def __init__(self, keys: Matcher, values: Mapping[str, T], default: T) -> None:
        self._values, self._default = list(values.values()), default
        self._first = functools.lru_cache(1)(keys.first)  # a rank is asked for again with its scale

    def __getitem__(self, path: str) -> T:
        number = self._first(path)
        return self._default if number is None else self._values[number]


class LoraConfig:
    """An adapter's config, read for one base. Its names and patterns match as they do in PEFT.

    Methods take a path as transformers has it, such as `model.layers.0.mlp.up_proj`.
    """

    def __init__(self, saved: Mapping[str, Any], tied_head: bool, paths: Mapping[str, str]) -> None:
        self.saved = saved
        self.fields = given = LoraFields.read(saved)
        self.warnings = fields.check_unknown_fields(saved)
        if saved.get("task_type") == "FEATURE_EXTRACTION":
            self.warnings.append(
                "it was trained to embed text (FEATURE_EXTRACTION), and here it generates."
            )
        self.embedding_path = paths.get(EMBEDDING, f"model.{EMBEDDING}")
        self._ends = {canonical(paths.get(end, end)): end for end in (EMBEDDING, HEAD)}

        self.keeps_tie = given.ensure_weight_tying and tied_head
        saved_names = {name.rpartition(".")[2] for name in given.modules_to_save}
        self._saves_tied_pair = self.keeps_tie and bool({EMBEDDING, HEAD} & saved_names)
        # PEFT knows the two only by these names, so it does not tie GPT-2's `wte`, for example.
        known_by_name = self._saves_tied_pair or self.embedding_path.endswith(EMBEDDING)
        self.head_copies_embedding = self.keeps_tie and known_by_name

        targets = given.target_modules or ([] if given.target_parameters else _DEFAULT_TARGETS)
        self._targeted = Matcher.of_modules(targets)
        self._targeted_paths = frozenset([] if isinstance(targets, str) else targets)
        self._targeted_layers = None if isinstance(targets, str) else _layer_matcher(given)
        self._targeted_parameters = Matcher.of_names(given.target_parameters)
        self._excluded = Matcher.of_modules(given.exclude_modules)
        self._saved_modules = Matcher.of_names(given.modules_to_save, inside=True)
        ranks, alphas = given.rank_pattern, given.alpha_pattern
        self._ranks = _PatternTable(Matcher.of_endings(ranks, "rank_pattern"), ranks, given.r)
        self._alphas = _PatternTable(
            Matcher.of_endings(alphas, "alpha_pattern"), alphas, given.lora_alpha
        )
        tokens = given.trainable_token_indices
        by_name = tokens if isinstance(tokens, dict) else {}
        self._tokens = _PatternTable[list[int]](Matcher.of_names(by_name), by_name, [])

    def rank(self, path: str) -> int:
        """The module's rank: from `rank_pattern`, or else `r`."""
        return self._ranks[path]

    def scale(self, path: str) -> float:
        """What the module's BA is multiplied by: alpha over the rank, or over its root."""
        rank = self.rank(path)
        return self._alphas[path] / (math.sqrt(rank) if self.fields.use_rslora else rank)

    def saves(self, path: str) -> bool:
        """Whether the module is trained whole, on its own or inside a module that is."""
        tied = self._saves_tied_pair and self._embedding_or_head(path) is not None
        return tied or self._saved_modules.matches(path)

    def trained_tokens(self, path: str) -> list[int]:
        """The ids of the rows that `trainable_token_indices` trains in this module."""
        indices = self.fields.trainable_token_indices
        if isinstance(indices, list):
            return indices if self._embedding_or_head(path) == EMBEDDING else []
        return self._tokens[path]

    def excludes(self, path: str) -> bool:
        """Whether PEFT gives the module no LoRA matrices, even if it is targeted."""
        return self._excluded.matches(path) or self.saves(path)

    def targets(self, path: str) -> bool:
        """Whether PEFT gives the module LoRA matrices."""
        if self.excludes(path):
            return False
        end = self._embedding_or_head(path)
        if self.keeps_tie and end == HEAD and self.targets(self.embedding_path):
            return True
        if self.fields.target_modules == "all-linear":  # Tinker's includes the head; PEFT's not
            return end is None or path.endswith(TINKER_HEAD) or path == f"model.{HEAD}"
        if path in self._targeted_paths:
            return True
        if self._targeted_layers is None:
            return self._targeted.matches(path)
        return self._targeted.matches(path) and self._targeted_layers.matches(path)

    def targets_parameter(self, path: str) -> bool:
        """Whether `target_parameters` names the parameter, such as `...mlp.gate.weight`."""
        return self._targeted_parameters.matches(path)

    def hint(self) -> str:
        """A sentence for a refusal if a name has an invisible character in it, or else nothing."""
        given = self.fields
        names = (given.target_modules, given.target_parameters, given.modules_to_save)
        text = "".join(name for field in (*names, given.rank_pattern) for name in field)
        return invisible.hint(text, "one of its names")

    def _embedding_or_head(self, path: str) -> str | None:
        """`EMBEDDING` or `HEAD`, if the path is that module's."""
        name = canonical(path)
        return name if name in (EMBEDDING, HEAD) else self._ends.get(name)


def parse(
    saved: Mapping[str, Any],
    base_layers: int,
    tied_head: bool,
    paths: Mapping[str, str] | None = None,
) -> LoraConfig:
    """Reads PEFT's or MLX's `adapter_config.json`. `paths` is as in `BaseDescription`."""
    if mlx.is_mlx(saved):
        saved = mlx.as_peft(saved, base_layers)
    return LoraConfig(saved, tied_head, paths or {})


def named_base(saved: Mapping[str, Any]) -> str | None:
    """The base that the config names. An adapter that no base could serve is refused first."""
    return parse(saved, base_layers=1, tied_head=False).fields.base_model_name_or_path


def _layer_matcher(given: LoraFields) -> Matcher | None:
    """Matches the modules inside `layers_to_transform`, if that is set."""
    layers, stacks = given.layers_to_transform, given.layers_pattern or "[^.]*"
    if layers == []:
        return None
    numbers = "|".join(map(str, [layers] if isinstance(layers, int) else sorted(set(layers))))
    names = [stacks] if isinstance(stacks, str) else stacks
    return Matcher.of_endings((rf"{name}\.({numbers})\..*" for name in names), "layers_pattern")
