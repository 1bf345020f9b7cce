"""Puts etcd, kube-apiserver and kubectl from conda-forge in a folder, with no need for conda."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve

PACKAGES = ["etcd", "kubernetes-server 1.34.*", "kubernetes-client 1.34.*"]


async def fetch(folder):
    records = await solve(["conda-forge"], PACKAGES, virtual_packages=VirtualPackage.detect())
    await install(records, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(sys.argv[1]))
