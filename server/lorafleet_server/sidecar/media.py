"""Finds media that a request gives by URL. vLLM would fetch it, from inside the cluster.

vLLM has many spellings: a part may have any type or none, and its URL may be a text or an object.
So the type is ignored, and whatever is not a part's text is looked at.
"""

from collections.abc import Iterator, Mapping
from typing import Any

_TEXT = {"text", "thinking", "refusal", "name", "filename", "uuid"}
_LOCATIONS = tuple(
    word + plural
    for word in ("url", "uri", "path", "image", "image_pil", "audio", "video")
    for plural in ("", "s")
)
_MEDIA_FIELDS = {"multi_modal_data", "mm_processor_kwargs", "media_io_kwargs"}


def field_with_url(fields: Mapping[str, Any]) -> str | None:
    """The first field that has a media URL, if any. A `data:` URL holds its media, and passes."""
    for name, value in fields.items():
        if any(_has_url(media, _is_location(key)) for key, media in _media(name, value)):
            return name
    return None


def _media(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Where a field may hold media. Tools' schemas and calls are the client's own, URLs and all."""
    items = value if isinstance(value, list) else [value]
    if name == "messages":
        contents = (message.get("content") for message in items if isinstance(message, dict))
        for content in contents:
            parts = content if isinstance(content, list) else [content]
            yield from (("", part) for part in parts if not isinstance(part, str))
    elif name == "prompt":
        yield from (("", item.get("multi_modal_data")) for item in items if isinstance(item, dict))
    elif name in _MEDIA_FIELDS or _is_location(name):
        yield name, value


def _has_url(value: Any, is_location: bool) -> bool:
    """Whether a value holds a URL. The limit on a body's depth bounds the recursion."""
    if isinstance(value, dict):
        return any(
            _has_url(item, _is_location(key))
            for key, item in value.items()
            if not (key in _TEXT and isinstance(item, str)) and key != "annotations"
        )
    if isinstance(value, list):
        return any(_has_url(item, is_location) for item in value)
    return isinstance(value, str) and _is_url(value, is_location)


def _is_url(text: str, is_location: bool) -> bool:
    """Whether a text may be a URL. Base64 and the names of types have no colon."""
    return (is_location or ":" in text) and not text.startswith("data:")


def _is_location(key: str) -> bool:
    return key.lower().endswith(_LOCATIONS)
