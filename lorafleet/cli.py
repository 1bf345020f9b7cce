"""The `lorafleet` command. Each subcommand imports what it needs, so that `--help` is quick."""

import logging
import sys
from collections.abc import Awaitable, Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option
from typer.core import TyperCommand

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NAMED_BASE = "[default: the one that the adapter names]"

app = typer.Typer(
    help="Serve fleets of LoRA adapters. If it says Ready, it answers as PEFT would.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Dtype(StrEnum):
    AUTO = "auto"
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


def _count(text: str) -> Any:
    return Option(min=1, metavar="N", help=text)


Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, metavar="PORT", help="The port to listen on.")]
Precision = Annotated[Dtype, Option(help="Of weights and cache; auto is the checkpoint's.")]
Namespace = Annotated[str | None, Option(help="[default: the pod's own, or the kubeconfig's]")]
TokenFile = Annotated[
    Path | None, Option(help="Admin tokens, one to a line. Needed on any address but loopback.")
]
Handover = Annotated[
    int,
    Option(min=0, metavar="N", help="How long to offer pinned adapters to peers after SIGTERM."),
]


class _ManyModules(TyperCommand):
    """Takes `--lora-modules a=x b=y`, as vLLM does, for the option given twice."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flag = "--lora-modules"
        spread: list[str] = []
        for word in args:
            if len(spread) > 1 and spread[-2] == flag and "=" in word and word[0] != "-":
                spread.append(flag)
            spread.append(word)
        return super().parse_args(ctx, spread)


@app.command(epilog="Example: lorafleet up examples --replicas 2")
def up(
    folder: Annotated[
        Path, Argument(exists=True, file_okay=False, metavar="DIR", help="Holds the manifests.")
    ],
    model: Annotated[str, Option(help="The base model: a Hub id or a folder.")] = DEFAULT_MODEL,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    replicas: Annotated[int, _count("How many pods share this machine.")] = 1,
    dtype: Precision = Dtype.AUTO,
) -> None:
    """Run the whole system with no cluster. Edits to DIR's manifests apply live."""
    from lorafleet import local

    _run(lambda: local.up(folder.absolute(), model, host, port, replicas, dtype.value))


@app.command(
    cls=_ManyModules,
    epilog=f"Example: lorafleet serve {DEFAULT_MODEL} --lora-modules sql=examples/adapters/sql",
)
def serve(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hub id or a folder.")],
    host: Host = "127.0.0.1",
    port: Port = 8000,
    dtype: Precision = Dtype.AUTO,
    device: Annotated[Device, Option(help="auto is a GPU if there is one.")] = Device.AUTO,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")] = None,
    served_model_name: Annotated[str | None, Option(help="[default: MODEL]")] = None,
    lora_modules: Annotated[
        list[str] | None, Option(metavar="NAME=URI...", help="Adapters to load at the start.")
    ] = None,
    chat_template: Annotated[str | None, Option(help="A Jinja template, or its file.")] = None,
    max_model_len: Annotated[int | None, _count("The longest prompt and answer.")] = None,
    max_num_seqs: Annotated[int, _count("The most requests in a step.")] = 128,
    max_num_batched_tokens: Annotated[int | None, _count("The most tokens in a step.")] = None,
    kv_cache_memory_bytes: Annotated[int | None, _count("The KV cache's size.")] = None,
    adapter_memory_bytes: Annotated[int | None, _count("Memory for adapters.")] = None,
    threads: Annotated[int | None, _count("[default: the cores that it may use]")] = None,
    admin_token_file: TokenFile = None,
    handover_seconds: Handover = 0,
) -> None:
    """Run one inference pod."""
    modules = _modules(lora_modules or [])
    from lorafleet_server import pod
    from lorafleet_server.engine.settings import EngineSettings

    settings = pod.PodSettings(
        model=model,
        revision=revision,
        served_model_name=served_model_name,
        chat_template=chat_template,
        lora_modules=modules,
        host=host,
        port=port,
        admin_token_file=admin_token_file,
        handover_seconds=handover_seconds,
        engine=EngineSettings(
            dtype=dtype.value,
            device=device.value,
            threads=threads,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            adapter_memory_bytes=adapter_memory_bytes,
        ),
    )
    _run(lambda: pod.run(settings))


@app.command(epilog="Example: lorafleet sidecar --adapter-dir /adapters")
def sidecar(
    adapter_dir: Annotated[
        Path,
        Option(exists=True, file_okay=False, help="A folder that vLLM sees at the same path."),
    ],
    vllm_url: Annotated[str, Option(help="Where vLLM listens.")] = "http://127.0.0.1:8001",
    revision: Annotated[str | None, Option(help="The one that vLLM was given.")] = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    admin_token_file: TokenFile = None,
    handover_seconds: Handover = 0,
) -> None:
    """Make a stock vLLM an inference pod."""
    if not vllm_url.startswith(("http://", "https://")):
        raise typer.BadParameter("it must begin with http:// or https://", param_hint="--vllm-url")
    from lorafleet_server.sidecar.app import SidecarSettings, run

    settings = SidecarSettings(
        vllm_url=vllm_url,
        adapter_dir=adapter_dir.absolute(),
        revision=revision,
        host=host,
        port=port,
        admin_token_file=admin_token_file,
        handover_seconds=handover_seconds,
    )
    _run(lambda: run(settings))


@app.command(epilog="Example: lorafleet operator --namespace ml --local-root /adapters")
def operator(
    namespace: Namespace = None,
    host: Host = "127.0.0.1",
    port: Port = 8080,
    advertise_url: Annotated[
        str | None, Option(help="Where pods reach it. [default: its host and port]")
    ] = None,
    store: Annotated[
        str | None,
        Option(help="A folder, or s3://, gs:// or az://, for artifacts. [default: temporary]"),
    ] = None,
    default_secret: Annotated[
        str | None, Option(help="A Secret for the store, and for sources with no secretRef.")
    ] = None,
    local_root: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="Allows file:// and ./ sources under it."),
    ] = None,
    admin_token_file: TokenFile = None,
    admin_token_secret: Annotated[
        str | None, Option(help="A Secret whose key `token` is used, and is made if absent.")
    ] = None,
) -> None:
    """Run the Kubernetes operator."""
    if admin_token_file and admin_token_secret:
        raise typer.BadParameter("give --admin-token-file or --admin-token-secret, not both")
    from lorafleet_fleet.web import bind
    from lorafleet_operator import handlers
    from lorafleet_operator.app import OperatorSettings

    settings = OperatorSettings(
        admin_token_file=admin_token_file,
        local_root=local_root,
        store=store,
        default_secret=default_secret,
        advertise_url=advertise_url,
    )
    _run(lambda: handlers.run(namespace, bind(host, port), settings, admin_token_secret))


@app.command(epilog="Example: lorafleet router --namespace ml --port 8000")
def router(
    namespace: Namespace = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    admin_token_file: TokenFile = None,
) -> None:
    """Run the endpoint that a cluster's clients use."""
    from lorafleet_fleet.kube import KubeCluster
    from lorafleet_fleet.web import bind
    from lorafleet_router.app import route

    def start() -> Awaitable[None]:
        cluster = KubeCluster(namespace)
        cluster.watch()
        return route(cluster, bind(host, port), admin_token_file)

    _run(start)


@app.command(epilog="Example: lorafleet status sql --namespace ml --watch")
def status(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="An object, or the name that it serves.")
    ] = None,
    namespace: Annotated[
        str | None,
        Option("--namespace", "-n", help="[default: your `lorafleet up`, or the kubeconfig's]"),
    ] = None,
    url: Annotated[str | None, Option(help="A router's own address, to ask it directly.")] = None,
    admin_token_file: Annotated[
        Path | None, Option(help="[default: that of `lorafleet up`, or the router's Secret]")
    ] = None,
    watch: Annotated[bool, Option("--watch", "-w", help="Keep it up to date.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for a pipeline.")] = False,
) -> None:
    """Show adapters, versions, pods and memory, of a cluster or of `lorafleet up`."""
    from lorafleet.status.command import show
    from lorafleet.status.reach import find_router

    def start() -> Awaitable[bool]:
        return show(find_router(namespace, url, admin_token_file), name, watch, as_json)

    _finish(start)


@app.command(epilog="Example: lorafleet check examples/sql.yaml examples/adapters/pirate")
def check(
    targets: Annotated[
        list[str],
        Argument(metavar="URI_OR_MANIFEST...", help="Adapters, manifests, or folders of those."),
    ],
    base: Annotated[
        str | None,
        Option(help=f"A model, or a file with a pod's GET /admin/base. {_NAMED_BASE}"),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for a pipeline.")] = False,
) -> None:
    """Give the operator's verdict, without the base's weights. Exits with 1 on a refusal."""
    from lorafleet.check import check

    _finish(lambda: check(targets, base, as_json))


@app.command(epilog="Example: lorafleet merge examples/adapters/sql --output sql-model")
def merge(
    adapter: Annotated[str, Argument(metavar="URI", help="A Hub id, a folder or a URI.")],
    output: Annotated[Path, Option(help="A new or an empty folder.")],
    base: Annotated[str | None, Option(help=f"A Hub id or a folder. {_NAMED_BASE}")] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"],
        Option(help="The half types round away part of what the adapter adds."),
    ] = "float32",
) -> None:
    """Write a base and an adapter as one model that transformers loads."""
    from lorafleet.merge import run

    async def start() -> bool:
        await run(adapter, base, dtype, output)
        return True

    _finish(start)


def _modules(pairs: list[str]) -> dict[str, str]:
    modules: dict[str, str] = {}
    for pair in pairs:
        name, _, location = pair.partition("=")
        if not name or not location or name in modules or not name.isprintable():
            problem = "repeats a name" if name in modules else "is not NAME=URI"
            raise typer.BadParameter(f"{pair!r} {problem}", param_hint="--lora-modules")
        modules[name] = location
    return modules


def _finish(start: Callable[[], Awaitable[bool]]) -> None:
    """For a command with an end. Unlike a server, it has failed if a signal stops it."""
    results = []

    async def keep() -> None:
        results.append(await start())

    _run(keep)
    raise typer.Exit(0 if results == [True] else 1)


def _run(start: Callable[[], Awaitable[None]]) -> None:
    import uvloop

    from lorafleet_fleet.web import LOG_FORMAT, StartupError, until_signalled

    logging.basicConfig(level=logging.WARNING, format=LOG_FORMAT)
    for package in ("", "_adapters", "_fleet", "_operator", "_router", "_server"):
        logging.getLogger(f"lorafleet{package}").setLevel(logging.INFO)

    async def main() -> None:
        await until_signalled(start())

    try:
        uvloop.run(main())
    except StartupError as error:
        sys.exit(f"lorafleet: {error}")
