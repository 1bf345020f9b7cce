"""Which of a source's files make the adapter, so that nothing else is downloaded."""

from collections.abc import Mapping
from pathlib import PurePosixPath

from lorafleet_adapters.refusal import Reason, Refusal, invalid, unsupported

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TEXT_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
MAX_WEIGHTS_BYTES = 16 << 30
MAX_TEXT_BYTES = 128 << 20
_OTHER_FORMATS = {
    "adapter_model.bin": "a pickle",
    "adapter_model.pt": "a pickle",
    "adapters.safetensors": "MLX's format",
}


def choose(sizes: Mapping[str, int], where: str) -> tuple[PurePosixPath, list[str]]:
    """The adapter's folder and the names in it to read, from a listing of paths and sizes."""
    folder = _adapter_folder(sizes, where)
    present = {p.name: sizes[str(p)] for p in map(PurePosixPath, sizes) if p.parent == folder}
    if WEIGHTS not in present:
        for name, kind in _OTHER_FORMATS.items():
            if name in present:
                remedy = f"Save the adapter again with PEFT, as {WEIGHTS}."
                raise unsupported(f"{name} in {where} is {kind}", remedy)
        raise invalid(f"{where} has {CONFIG} but no {WEIGHTS}. Upload both.")
    names = [name for name in (CONFIG, WEIGHTS, *TEXT_FILES) if name in present]
    for name in names:
        limit = MAX_WEIGHTS_BYTES if name == WEIGHTS else MAX_TEXT_BYTES
        if present[name] > limit:
            message = f"{name} in {where} has {present[name]:,} bytes; the limit is {limit:,}."
            raise Refusal(Reason.TOO_LARGE, message)
    return folder, names


def _adapter_folder(sizes: Mapping[str, int], where: str) -> PurePosixPath:
    if CONFIG in sizes or WEIGHTS in sizes:
        folders = [PurePosixPath()] if CONFIG in sizes else []
    else:
        folders = sorted(p.parent for p in map(PurePosixPath, sizes) if p.name == CONFIG)
    if len(folders) == 1:
        return folders[0]
    if folders:
        raise invalid(
            f"{where} holds several adapters: {', '.join(map(str, folders))}. "
            "Name one as the source's subfolder, or in the path."
        )
    whole_model = "config.json" in sizes and WEIGHTS not in sizes
    raise invalid(
        f"{where} has no {CONFIG}{': it looks like a whole model' if whole_model else ''}. "
        "Point to the folder that PEFT's save_pretrained wrote."
    )
