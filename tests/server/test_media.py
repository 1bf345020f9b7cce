"""What the sidecar keeps from vLLM, and what it must know of vLLM's flags."""

import pytest

from lorafleet_fleet.serving.web import ApiError
from lorafleet_server.sidecar.discovery import flags_that_change_answers
from lorafleet_server.sidecar.proxy import Generation

SPELLINGS = [
    lambda url: {"type": "image_url", "image_url": {"url": url}},
    lambda url: {"type": "audio_url", "audio_url": {"url": url}},
    lambda url: {"type": "video_url", "video_url": {"url": url}},
    lambda url: {"type": "input_image", "image_url": url, "detail": "auto"},
    lambda url: {"image_url": url},
    lambda url: {"type": "text", "text": "hi", "uuid": "id:1", "video_url": url},
    lambda url: {"type": "image", "image": url},
    lambda url: {"type": "video", "video": [url]},
    lambda url: {"image_pil": url},
]
URL, DATA = "http://127.0.0.1:1/a.png", "data:image/png;base64,AA/A"


def chat(content, **fields):
    return {"model": "sql", "messages": [{"role": "user", "content": content}], **fields}


@pytest.mark.parametrize("part", SPELLINGS)
def test_media_passes_only_in_a_data_url_however_its_part_is_spelled(part):
    Generation(**chat(["look", part(DATA)]))
    for url in (URL, f" {URL.upper()}", "file:///a.png", "//127.0.0.1/a", "file.png", f" {DATA}"):
        for content in (["look", part(url)], part(url)):
            with pytest.raises(ApiError) as refused:
                Generation(**chat(content))
            assert (refused.value.status, refused.value.body["error"]["param"]) == (400, "messages")


@pytest.mark.parametrize(
    "body",
    [
        chat([{"type": "input_audio", "input_audio": {"data": URL, "format": "wav"}}]),
        chat([{"type": "unheard_of", "source": {"where": URL}}]),
        chat("hi", mm_processor_kwargs={"images": [URL]}),
        {"model": "sql", "prompt": [{"prompt": "hi", "multi_modal_data": {"image": URL}}]},
        {"model": "sql", "prompt": "hi", "image_url": URL},
    ],
)
def test_a_url_is_refused_wherever_else_media_may_go(body):
    with pytest.raises(ApiError):
        Generation(**body)


def test_a_url_in_text_or_in_a_tool_is_no_media():
    schema = {"properties": {"image_url": {"type": "string", "default": URL}}}
    body = chat([URL, {"type": "text", "text": URL}], tools=[{"function": {"parameters": schema}}])
    call = {"function": {"name": "get", "arguments": {"url": URL}}}
    body["messages"].append({"role": "assistant", "content": URL, "tool_calls": [call]})
    Generation(**body)
    Generation(model="sql", prompt=[URL])


def test_only_the_flags_that_change_answers_tell_vllm_pods_apart():
    one = flags_that_change_answers(["--max-loras=4", "--chat-template=a", "--enforce-eager"])
    assert one == flags_that_change_answers(["--chat_template", "a"]) == {"--chat-template": "a"}
