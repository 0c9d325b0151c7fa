"""A client for the API server that speaks plain JSON.

The typed client would refuse pod fields that are newer than itself.
"""

import asyncio
import contextlib
import json
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import aiohttp
from kubernetes.aio import client, config

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.paths import ONLY_METADATA, path
from rankwise_operator.controller.metrics import API_ERRORS

T = TypeVar("T")

TIMEOUT_SECONDS = 30
# Concurrent requests for one job. More would only make other jobs' requests wait longer.
MAX_IN_FLIGHT = 8
# Concurrent lists of pods. Each scans a whole namespace, so they must not pile up on a slow server.
MAX_POD_LISTS = 8
# Concurrent new Services in one namespace. The server allocates IPs slowly, so more time out.
MAX_NEW_SERVICES = 8
# Objects in one page of a list. Parsing a page blocks the event loop, and so every other job.
PAGE_SIZE = 500
# After this many answers of 429, a request fails, and its pass backs off.
MAX_THROTTLINGS = 4

_JSON = "application/json"
_MERGE_PATCH = "application/merge-patch+json"
_STRATEGIC_MERGE_PATCH = "application/strategic-merge-patch+json"


class ApiError(Exception):
    """The API server refused a request. `status` is the HTTP status code."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


async def load_configuration() -> client.Configuration:
    """Uses the pod's service account, or outside a pod the kubeconfig."""
    # Ignore the environment, as kopf does, or each request would look for a proxy and a ~/.netrc.
    configuration = client.Configuration(client_session_kwargs={"trust_env": False})
    # So that a few large jobs behind a slow webhook leave connections for the others.
    configuration.connection_pool_maxsize = 128 * MAX_IN_FLIGHT
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config(configuration)
    else:
        await config.load_kube_config(client_configuration=configuration)
    return configuration


async def for_each(items: Sequence[T], act: Callable[[T], Awaitable[object]]) -> None:
    """Acts on the items in concurrent batches, and raises the first error once its batch is over.

    Batches start at one item and double, so that a refusal costs one request and not thousands.
    """
    start, size = 0, 1
    while batch := items[start : start + size]:
        for result in await asyncio.gather(*map(act, batch), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
        start, size = start + size, min(2 * size, MAX_IN_FLIGHT)


class Kube:
    """Sends the requests of all jobs, within the limits above.

    It remembers the newest resource version that it has seen on any pod, so that a pass never lists
    pods as they were before an earlier pass's writes. `get`, `patch` and `delete` take a missing
    object as no error.
    """

    def __init__(self, api: client.ApiClient, guard: Callable[[], None] = lambda: None) -> None:
        """`guard` is called before each request, and can raise to prevent it."""
        self._api, self._guard = api, guard
        self._pod_version, self._pod_lists = 0, asyncio.Semaphore(MAX_POD_LISTS)
        self._long_pod_lists: set[tuple[str, str]] = set()  # their namespaces and selectors
        self._new_services = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(MAX_NEW_SERVICES)
        )

    def record_pod_version(self, metadata: Mapping[str, Any]) -> None:
        """From now on, `pods` returns no list that is older than this pod."""
        self._pod_version = max(self._pod_version, int(metadata["resourceVersion"]))

    async def pods(self, namespace: str, selector: str, expected: int = 0) -> list[Manifest]:
        """Lists pods from the server's cache. A plain list may read a whole namespace from etcd.

        Some versions of Kubernetes also go to etcd for a list in pages. So it asks for pages only
        if more than one page of pods is `expected`, or was there the last time.
        """
        where, query = path("Pod", namespace), {"labelSelector": selector}
        if expected > PAGE_SIZE or (namespace, selector) in self._long_pod_lists:
            query["limit"] = str(PAGE_SIZE)
        async with self._pod_lists:
            pages = self._list(where, query, await self._first_page_of_pods(where, query))
            try:
                pods = [_without_managed_fields(pod) async for pod in pages]
            except ApiError as error:
                if error.status != 410:
                    raise
                # While no pod changes, the cache stays at a version that etcd in time forgets.
                pods = await self.items(where, labelSelector=selector)
        for pod in pods:
            self.record_pod_version(pod["metadata"])
        self._long_pod_lists.discard((namespace, selector))
        if len(pods) > PAGE_SIZE:
            self._long_pod_lists.add((namespace, selector))
        return pods

    async def _first_page_of_pods(self, where: str, query: dict[str, str]) -> Manifest:
        """The later pages are at the same resource version as this one."""
        floor = self._pod_version
        age = {"resourceVersion": str(floor), "resourceVersionMatch": "NotOlderThan"}
        try:
            return await self._call("GET", where, None, query | age)
        except ApiError as error:
            if "Too large resource version" not in str(error):
                raise
        page = await self._call("GET", where, None, query)  # the cache lags
        if int(page["metadata"]["resourceVersion"]) < floor:  # or etcd was restored
            self._pod_version = 0
        return page

    async def get(self, where: str) -> Manifest | None:
        return await self._call_unless_missing("GET", where)

    async def items(self, where: str, **query: str) -> list[Manifest]:
        return [item async for item in self.each(where, **query)]

    async def each(self, where: str, **query: str) -> AsyncIterator[Manifest]:
        """Like `items`, but holds only one page at a time."""
        async for item in self._list(where, query | {"limit": str(PAGE_SIZE)}):
            yield _without_managed_fields(item)

    async def metadata(self, where: str, **query: str) -> AsyncIterator[Manifest]:
        """Lists only the objects' metadata, which is far cheaper than `items`."""
        query["limit"] = str(PAGE_SIZE)
        async for item in self._list(where, query, accept=ONLY_METADATA):
            yield item["metadata"]

    async def served(self, kind: str, api_versions: Sequence[str]) -> str | None:
        """The first of these API versions in which the cluster has that kind, if any."""
        for version in api_versions:
            found = await self.get(f"/apis/{version}")
            if found and any(resource["kind"] == kind for resource in found["resources"]):
                return version
        return None

    async def create(self, manifest: Manifest) -> Manifest:
        namespace = manifest["metadata"]["namespace"]
        where = path(manifest["kind"], namespace, api_version=manifest["apiVersion"])
        is_service = manifest["kind"] == "Service"
        async with self._new_services[namespace] if is_service else contextlib.nullcontext():
            return _without_managed_fields(
                await self._call("POST", where, manifest, {"fieldValidation": "Strict"})
            )

    async def replace(self, where: str, manifest: Manifest) -> Manifest:
        return await self._call("PUT", where, manifest)

    async def patch(self, where: str, patch: Manifest) -> None:
        await self._call_unless_missing("PATCH", where, patch, _MERGE_PATCH)

    async def remove_finalizers(self, where: str, finalizers: Sequence[str]) -> None:
        """Leaves a pod's other finalizers alone, and cannot conflict with another write."""
        patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": list(finalizers)}}
        await self._call_unless_missing("PATCH", where, patch, _STRATEGIC_MERGE_PATCH)

    async def delete(self, where: str, uid: str | None = None, grace: int | None = None) -> None:
        """With `uid`, it refuses to delete another object that has taken the same name."""
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        await self._call_unless_missing("DELETE", where, options | {"gracePeriodSeconds": grace})

    async def _list(
        self, where: str, query: dict[str, str], page: Manifest | None = None, accept: str = _JSON
    ) -> AsyncIterator[Manifest]:
        """Yields the items of all pages. `page` is the first, if that has been read already."""
        query = dict(query)
        while True:
            page = page or await self._call("GET", where, None, query, accept)
            for item in page["items"] or []:
                yield item
            more, page = page["metadata"].get("continue"), None
            if not more:
                return
            query["continue"] = more

    async def _call_unless_missing(
        self, method: str, where: str, body: Manifest | None = None, content: str = _JSON
    ) -> Manifest | None:
        try:
            return await self._call(method, where, body, content=content)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def _call(
        self,
        method: str,
        where: str,
        body: Manifest | None,
        query: dict[str, str] | None = None,
        accept: str = _JSON,
        content: str = _JSON,
    ) -> Manifest:
        """Sends one request, and again if the server throttles it. Raises `ApiError` if refused."""
        request = await self._api.param_serialize(
            method,
            where,
            query_params=list((query or {}).items()),
            header_params={"Accept": accept, "Content-Type": content},
            body=body,
            auth_settings=["BearerToken"],
        )
        for tries in range(1, MAX_THROTTLINGS + 1):
            self._guard()
            try:
                response = await self._api.call_api(*request, _request_timeout=TIMEOUT_SECONDS)
                data = await response.read()
            except (aiohttp.ClientError, TimeoutError):
                API_ERRORS.labels("none").inc()
                raise
            if response.status < 300:
                answer: Manifest = json.loads(data)
                if answer.get("kind") == "Pod":
                    self.record_pod_version(answer["metadata"])
                return answer
            if response.status != 404:
                API_ERRORS.labels(response.status).inc()
            if response.status != 429 or tries == MAX_THROTTLINGS:
                break
            wait = response.headers.get("Retry-After", "")
            await asyncio.sleep(min(int(wait), TIMEOUT_SECONDS) if wait.isdecimal() else tries)
        try:
            message = json.loads(data)["message"]
        except (ValueError, KeyError):  # the answer of a proxy, and not of the API server
            message = f"{response.status} {response.reason}"
        raise ApiError(response.status, message)


def _without_managed_fields(manifest: Manifest) -> Manifest:
    """Drops the record of who set which field, which nothing here reads and is half of a pod."""
    manifest["metadata"].pop("managedFields", None)
    return manifest
