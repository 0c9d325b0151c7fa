"""The client, against a server on loopback that answers as told."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from kubernetes.aio.client import ApiClient, Configuration

from rankwise_operator.controller.kube import MAX_NEW_SERVICES, MAX_THROTTLINGS, ApiError, Kube
from rankwise_operator.controller.lease import Lease, LeaseLost, Timing


def against(answer, scenario):
    async def run():
        async with RawTestServer(answer) as server:
            host = str(server.make_url("")).rstrip("/")
            async with ApiClient(Configuration(host=host)) as api:
                return await scenario(Kube(api))

    return asyncio.run(run())


def throttling(times):
    answers = [web.Response(status=429, headers={"Retry-After": "0"}) for _ in range(times)]

    async def answer(_):
        return answers.pop() if answers else web.json_response({"ok": True})

    return answer


def test_a_throttled_request_is_sent_again_but_not_for_ever():
    assert against(throttling(MAX_THROTTLINGS - 1), lambda kube: kube.get("/a")) == {"ok": True}
    with pytest.raises(ApiError, match="429"):
        against(throttling(MAX_THROTTLINGS), lambda kube: kube.get("/a"))


def test_a_list_is_read_to_its_last_page():
    async def answer(request):
        page = int(request.query.get("continue", 0))
        more = {"continue": str(page + 1)} if page < 2 else {}
        return web.json_response({"metadata": more, "items": [{"metadata": {"name": page}}]})

    found = against(answer, lambda kube: kube.items("/a"))
    assert [it["metadata"]["name"] for it in found] == [0, 1, 2]


def test_pods_come_from_the_cache_but_never_older_than_our_own_writes():
    asked = []

    async def answer(request):
        if request.method == "POST":
            return web.json_response({"kind": "Pod", "metadata": {"resourceVersion": "10"}})
        asked.append(request.query.get("resourceVersion"))
        if asked[-1] == "11":
            return web.json_response({"message": "Too large resource version: 11"}, status=504)
        return web.json_response(
            {
                "metadata": {"resourceVersion": "9"},
                "items": [{"metadata": {"resourceVersion": "9"}}],
            }
        )

    async def scenario(kube):
        await kube.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "ns"}})
        await kube.pods("ns", "a=b"), await kube.pods("ns", "a=b")
        kube.note_pod({"resourceVersion": "11"})
        await kube.pods("ns", "a=b")
        return await kube.pods("ns", "a=b")

    assert len(against(answer, scenario)) == 1
    assert asked == ["10", "10", "11", None, "9"]


def test_a_crowd_of_new_services_waits_its_turn_and_holds_up_no_other_namespace():
    arrived, is_full, is_open = [], asyncio.Event(), asyncio.Event()

    async def answer(request):
        if "/crowded/" in request.path:
            arrived.append(request)
            if len(arrived) == MAX_NEW_SERVICES:
                is_full.set()
            await is_open.wait()
        return web.json_response({"metadata": {}})

    def service(namespace):
        return {"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": namespace}}

    async def scenario(kube):
        crowd = asyncio.gather(*(kube.create(service("crowded")) for _ in range(30)))
        await is_full.wait()
        await asyncio.wait_for(kube.create(service("other")), 30)
        at_once = len(arrived)
        is_open.set()
        return at_once, len(await crowd)

    assert against(answer, scenario) == (MAX_NEW_SERVICES, 30)


def test_a_leader_that_cannot_renew_has_stopped_before_another_starts():
    stored, timing = {"spec": {}}, Timing(duration=2, renew_deadline=1.5, period=0.05)
    barred = set()

    async def answer(request):
        if request.method == "PUT":
            lease = await request.json()
            if lease["spec"].get("holderIdentity") in barred:
                return web.Response(status=500)
            stored.update(lease)
        return web.json_response(stored)

    async def scenario(kube):
        first, second = (Lease(kube, "ns", "lease", holder, timing) for holder in "ab")
        await first.acquire()
        barred.add("a")
        keeping = asyncio.create_task(first.keep())
        await second.acquire()
        with pytest.raises(LeaseLost):
            first.check()
        with pytest.raises(LeaseLost):
            await keeping
        await first.release()
        assert stored["spec"]["holderIdentity"] == "b"
        await second.release()
        assert "holderIdentity" not in stored["spec"]

    against(answer, scenario)
