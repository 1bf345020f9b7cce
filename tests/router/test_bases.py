"""A pool whose pods are not all alike."""

import asyncio
from dataclasses import replace

from aiohttp import web as aioweb

from lorafleet.status import tables
from lorafleet_fleet.admin.overview import Overview
from support.fleets import adapter, serving
from support.scripted import ASK, ScriptedPod, fine, router, run


def with_base(pod, **fields):
    pod.inventory.base = pod.inventory.base.model_copy(update=fields)
    return pod


def with_context(context, *digests):
    async def answer(request):
        if len((await request.json())["prompt"]) <= context:
            return await fine(request)
        message = f"This model's maximum context length is {context} tokens"
        return aioweb.json_response({"error": {"message": message}}, status=400)

    return with_base(ScriptedPod(answer, *digests), max_model_len=context)


@run
async def test_a_long_prompt_goes_to_a_pod_that_fits_it_even_one_that_lacks_the_adapter(tmp_path):
    small, medium, large = with_context(10, "one"), with_context(20, "one"), with_context(30)
    async with router(tmp_path, small, medium, large) as client:

        async def ask(tokens):
            return await client.post("/v1/completions", json=ASK | {"prompt": [1] * tokens})

        assert (await client.get("/v1/models/sql")).json()["max_model_len"] == 30
        assert (await ask(20)).is_success and not large.loads
        assert (await ask(30)).is_success and len(large.loads) == 1
        refusal = await ask(31)
    assert refusal.status_code == 400 and "length is 30" in refusal.text


@run
async def test_another_refusal_is_not_tried_on_a_larger_pod(tmp_path):
    async def refuses(_):
        return aioweb.json_response({"error": {"message": "top_p"}}, status=400)

    pods = with_base(ScriptedPod(refuses, "one"), max_model_len=10), with_context(20, "one")
    async with router(tmp_path, *pods) as client:
        assert (await client.post("/v1/completions", json=ASK)).status_code == 400
    assert not pods[1].asked


@run
async def test_status_names_a_lossy_flag_and_a_slow_path_and_a_pool_keeps_one_arithmetic(tmp_path):
    exact = with_base(ScriptedPod(fine, "one"), identity={"arithmetic": "exact"})
    lossy = with_base(ScriptedPod(fine, "one"), identity={"arithmetic": "--quantization int8"})
    exact.inventory.slow_paths = ["CUDA graphs", "tuned kernels"]
    async with router(tmp_path, exact, lossy) as client:
        reply = await client.get("/admin/overview")
    assert [
        (v.get("differs"), v.get("lossy"), v.get("slowPaths")) for v in reply.json()["pods"]
    ] == [
        (None, None, ["CUDA graphs", "tuned kernels"]),
        (["arithmetic"], "--quantization int8", None),
    ]
    *_, pool, pod = map(str, tables.render(Overview.model_validate_json(reply.text)))
    assert pool == 'Pool "default" has pods with --quantization int8, which is lossy.'
    assert "slow path: it runs without CUDA graphs, tuned kernels." in pod


@run
async def test_a_pod_with_another_template_is_shown_and_takes_over_with_no_failure(tmp_path):
    old = with_base(ScriptedPod(fine, "one"), identity={"chat template": "a"})
    new = with_base(ScriptedPod(fine), identity={"chat template": "b"})
    async with router(tmp_path, old, new) as client:

        async def all_answer():
            bodies = [ASK, ASK | {"model": "base"}] * 8
            replies = await asyncio.gather(
                *(client.post("/v1/completions", json=b) for b in bodies)
            )
            return all(reply.is_success for reply in replies)

        assert await all_answer() and not new.asked
        views = (await client.get("/admin/overview")).json()["pods"]
        assert [(view["state"], view.get("differs")) for view in views] == [
            ("Serving", None),
            ("OtherBase", ["chat template"]),
        ]
        metrics = (await client.get("/metrics")).text
        assert 'lorafleet_pool_other_base_pods{pool="default"} 1.0' in metrics

        client.cluster.pods[0] = replace(client.cluster.pods[0], leaving=True)
        assert await all_answer()
    assert (len(old.asked), len(new.asked), new.loads) == (16, 16, [[old.url]])


@run
async def test_an_old_base_answers_for_a_version_until_its_status_has_moved(tmp_path):
    first, last = ScriptedPod(fine, "one"), ScriptedPod(fine)
    new = with_base(ScriptedPod(fine, "two"), fingerprint="base-2")
    for pod in (first, last, new):
        pod.member = {"deployment": "a", "template": "new" if pod is new else "old"}
    async with router(tmp_path, first, last, new) as client:
        members, adapters = client.cluster.pods, client.cluster.adapters

        async def asked():
            await asyncio.sleep(0.1)  # for the router to read the change
            for body in (ASK, ASK | {"model": "base"}):
                assert (await client.post("/v1/completions", json=body)).is_success
            return [pod.asked.pop(0) if pod.asked else None for pod in (first, last, new)]

        members[0] = replace(members[0], leaving=True)
        assert await asked() == ["one", None, "base"]
        assert await asked() == [None, "one", "base"] and last.loads == [[first.url]]
        del members[0]
        members[1] = replace(members[1], leaving=True)
        assert await asked() == [None, "one", "base"]
        status = serving("sql", "two").model_copy(update={"base_fingerprint": "base-2"})
        adapters["sql"] = adapter(status=status)
        assert await asked() == [None, None, "two"]
