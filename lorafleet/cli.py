"""The `lorafleet` command. Each subcommand imports what it needs, so that `--help` is quick."""

from collections.abc import Awaitable
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from lorafleet.commands import serve, up
from lorafleet.commands.options import (
    AccessLog,
    AdapterDisk,
    AllowedHosts,
    ApiKeys,
    ApiKeysDir,
    ClusterNetworks,
    Handover,
    Host,
    LogFormat,
    Namespace,
    Port,
    TenantsFile,
    TokenFile,
    guard,
)
from lorafleet.commands.running import finish, run
from lorafleet.commands.vllm_flags import VllmCommand

_NAMED_BASE = "[default: the one that the adapter names]"
_BaseRevision = Annotated[
    str | None, Option(help="Of a base on the Hub. [default: the one that the adapter pins]")
]

app = typer.Typer(
    help="Serve fleets of LoRA adapters. If it says Ready, it answers as PEFT would.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"lorafleet {version('lorafleet')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


app.command(cls=up.UpCommand, epilog=up.EPILOG)(up.up)
app.command(cls=VllmCommand, epilog=serve.EXAMPLE)(serve.serve)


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
    adapter_disk_bytes: AdapterDisk = None,
    api_keys: ApiKeys = None,
    api_keys_dir: ApiKeysDir = None,
    log_format: LogFormat = "text",
    access_log: AccessLog = True,
) -> None:
    """Make a stock vLLM an inference pod."""
    if not vllm_url.startswith(("http://", "https://")):
        raise typer.BadParameter("it must begin with http:// or https://", param_hint="--vllm-url")
    from lorafleet_fleet.serving.authentication import AuthSettings
    from lorafleet_server.sidecar import app as sidecar

    settings = sidecar.SidecarSettings(
        vllm_url=vllm_url,
        adapter_dir=adapter_dir.absolute(),
        revision=revision,
        host=host,
        port=port,
        admin_token_file=admin_token_file,
        handover_seconds=handover_seconds,
        adapter_disk_bytes=adapter_disk_bytes,
        auth=AuthSettings(
            api_keys=api_keys or (), api_keys_dir=api_keys_dir, access_log=access_log
        ),
    )
    run(lambda: sidecar.run(settings), log_format)


@app.command(epilog="Example: lorafleet operator --namespace ml --local-root /adapters")
def operator(
    namespace: Namespace = None,
    tenants_file: TenantsFile = None,
    host: Host = "127.0.0.1",
    port: Port = 8080,
    advertise_url: Annotated[
        str | None, Option(help="Where pods reach it. [default: its host and port]")
    ] = None,
    store: Annotated[
        str | None,
        Option(help="A folder, or s3://, gs:// or az://, for artifacts. [default: temporary]"),
    ] = None,
    store_grace_hours: Annotated[
        float,
        Option(min=0, metavar="N", help="How long the store keeps an artifact that nothing uses."),
    ] = 24,
    default_secret: Annotated[
        str | None, Option(help="A Secret for the store, and for sources with no secretRef.")
    ] = None,
    allow_secret: Annotated[
        list[str] | None,
        Option(
            metavar="[NAMESPACE/]NAME",
            help="A Secret that a secretRef may name without its label. Repeat for more.",
        ),
    ] = None,
    local_root: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="Allows file:// and ./ sources under it."),
    ] = None,
    allow_host: AllowedHosts = None,
    cluster_network: ClusterNetworks = None,
    admin_token_file: TokenFile = None,
    admin_token_secret: Annotated[
        str | None, Option(help="A Secret whose key `token` is used, and is made if absent.")
    ] = None,
    log_format: LogFormat = "text",
) -> None:
    """Run the Kubernetes operator."""
    if admin_token_file and admin_token_secret:
        raise typer.BadParameter("give --admin-token-file or --admin-token-secret, not both")
    from lorafleet_fleet.serving.lifecycle import bind
    from lorafleet_fleet.tenants_file import read_tenants
    from lorafleet_operator.app import OperatorSettings
    from lorafleet_operator.kube.main import run_operator

    settings = OperatorSettings(
        admin_token_file=admin_token_file,
        local_root=local_root,
        guard=guard(allow_host, cluster_network),
        store=store,
        store_grace_seconds=store_grace_hours * 3600,
        default_secret=default_secret,
        allowed_secrets=tuple(allow_secret or ()),
        advertise_url=advertise_url,
    )

    def start() -> Awaitable[None]:
        tenants = read_tenants(tenants_file)
        return run_operator(namespace, bind(host, port), settings, admin_token_secret, tenants)

    run(start, log_format)


@app.command(epilog="Example: lorafleet router --namespace ml --port 8000")
def router(
    namespace: Namespace = None,
    tenants_file: TenantsFile = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    admin_token_file: TokenFile = None,
    api_keys: ApiKeys = None,
    api_keys_dir: ApiKeysDir = None,
    log_format: LogFormat = "text",
    access_log: AccessLog = True,
) -> None:
    """Run the endpoint that a cluster's clients use."""
    from lorafleet_fleet.cluster.kube import KubeCluster
    from lorafleet_fleet.cluster.watch import while_watching
    from lorafleet_fleet.serving.authentication import AuthSettings
    from lorafleet_fleet.serving.lifecycle import bind
    from lorafleet_fleet.tenants_file import read_tenants
    from lorafleet_router.app import route

    def start() -> Awaitable[None]:
        cluster = KubeCluster(namespace, read_tenants(tenants_file))
        auth = AuthSettings(
            api_keys=api_keys or (), api_keys_dir=api_keys_dir, access_log=access_log
        )
        serving = route(cluster, bind(host, port), admin_token_file, auth)
        return while_watching(cluster.informer, serving)

    run(start, log_format)


@app.command(epilog="Example: lorafleet status sql --namespace ml --watch")
def status(
    name: Annotated[
        str | None,
        Argument(metavar="[NAME]", help="An object, a tenant's namespace/name, or a served name."),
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
    from lorafleet.status.connection import find_router

    def start() -> Awaitable[bool]:
        return show(find_router(namespace, url, admin_token_file), name, watch, as_json)

    finish(start)


@app.command(epilog="Example: lorafleet check examples/sql.yaml examples/adapters/pirate")
def check(
    targets: Annotated[
        list[str],
        Argument(
            metavar="URI_OR_MANIFEST...",
            help="Adapters, manifests, folders of manifests, or - for standard input.",
        ),
    ],
    base: Annotated[
        str | None,
        Option(help=f"A model, or a file with a pod's GET /admin/base. {_NAMED_BASE}"),
    ] = None,
    revision: _BaseRevision = None,
    local_root: Annotated[
        Path | None,
        Option(
            exists=True,
            file_okay=False,
            help="As the operator's: ./ sources begin here, and file:// ones must lie under it. "
            "[default: the folder that is checked]",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for a pipeline.")] = False,
) -> None:
    """Give the operator's verdict, without the base's weights. Exits with 1 on a refusal."""
    from lorafleet.adapter_tools.check import check

    finish(lambda: check(targets, base, revision, local_root, as_json))


@app.command(epilog="Example: lorafleet merge examples/adapters/sql --output sql-model")
def merge(
    adapter: Annotated[str, Argument(metavar="URI", help="A Hub id, a folder or a URI.")],
    output: Annotated[Path, Option(help="A new or an empty folder.")],
    base: Annotated[str | None, Option(help=f"A Hub id or a folder. {_NAMED_BASE}")] = None,
    revision: _BaseRevision = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"],
        Option(help="The half types round away part of what the adapter adds."),
    ] = "float32",
) -> None:
    """Write a base and an adapter as one model that transformers loads."""
    from lorafleet.adapter_tools import merge

    async def start() -> bool:
        await merge.run(adapter, base, revision, dtype, output)
        return True

    finish(start)
