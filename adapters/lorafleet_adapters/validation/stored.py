"""An artifact's tensors in place of its source's weights, for checking it against another base."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open

from lorafleet_adapters import modules
from lorafleet_adapters.artifact import BIAS, Parts, read_header
from lorafleet_adapters.base import BaseDescription, Mismatch
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.reading.weights import bfloat16
from lorafleet_adapters.shapes import check_shapes
from lorafleet_adapters.validation import vllm, vocabulary


class NeedsSource(Exception):
    """The source's weights would give other tensors on this base than the artifact has."""


@dataclass(frozen=True)
class Stored:
    """An artifact in the store, whose tensors may serve for another base without a new fetch."""

    path: Path
    # These are of the base that its tensors were made for.
    tied_head: bool
    vocab_size: int

    def fit(self, base: BaseDescription) -> tuple[dict[str, Parts], dict[str, float], int]:
        """Checks the tensors against `base`. Returns parts, scales and the vocabulary's size."""
        header, shapes = read_header(self.path), base.shapes()
        # The embedding's and the head's tensors were copied and sized for the earlier base.
        same_vocabulary = (self.tied_head, self.vocab_size) == (base.tied_head, base.vocab_size)
        if not same_vocabulary and {EMBEDDING, HEAD} & header.shapes.keys():
            raise NeedsSource
        if base.vllm:
            vllm.check_parts(header.shapes)
        for module, own in header.shapes.items():
            if module not in shapes:
                if modules.may_be_fused(module) or modules.unfused(module) != [module]:
                    raise NeedsSource  # this base fuses or splits its layers differently
                raise Mismatch.no_module(module)
            if BIAS in own and module not in base.biases:
                raise Mismatch.no_bias(module)
            check_shapes(module, own, header.adapted_shape(module, shapes[module]))
        if any(dtype == "BF16" for dtype, _ in header.stored.values()):
            bfloat16()  # teaches numpy that dtype
        with safe_open(self.path, "numpy") as file:
            parts = {
                module: {part: file.get_tensor(header.key(module, part)) for part in own}
                for module, own in header.shapes.items()
            }
        return parts, header.scales, vocabulary.size_of(parts, base)
