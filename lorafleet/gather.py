"""Under `lorafleet up`, the one port gives the operator's and the pods' metrics too."""

import asyncio
from collections.abc import Iterable, Mapping

import aiohttp
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

_TIMEOUT = aiohttp.ClientTimeout(total=5)


async def gathered(urls: Mapping[str, str]) -> Iterable[Metric]:
    """Each sample gets the label `pod`, as it would in a cluster."""
    async with aiohttp.ClientSession(timeout=_TIMEOUT) as session:

        async def scrape(url: str) -> str:
            try:
                async with session.get(f"{url}/metrics", raise_for_status=True) as reply:
                    return await reply.text()
            except (aiohttp.ClientError, TimeoutError):  # it is starting or has gone
                return ""

        texts = await asyncio.gather(*map(scrape, urls.values()))
    merged: dict[str, Metric] = {}
    for pod, text in zip(urls, texts, strict=True):
        for family in text_string_to_metric_families(text):
            if not family.name.startswith("process_"):  # the router has those names itself
                whole = Metric(family.name, family.documentation, family.type)
                samples = (s._replace(labels=s.labels | {"pod": pod}) for s in family.samples)
                merged.setdefault(family.name, whole).samples += samples
    return merged.values()
