"""The API server, in plain JSON. The typed client would refuse pod fields newer than itself."""

import json
import os

from kubernetes.aio import client, config

from rankwise_operator.api.base import API_VERSION, KIND, PLURAL, Manifest

TIMEOUT_SECONDS = 30


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


async def load_configuration() -> client.Configuration:
    configuration = client.Configuration()
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config(configuration)
    else:
        await config.load_kube_config(client_configuration=configuration)
    return configuration


def path(kind: str, namespace: str | None, name: str = "") -> str:
    root, plural = (f"/apis/{API_VERSION}", PLURAL) if kind == KIND else ("/api/v1", f"{kind}s")
    return f"{root}/namespaces/{namespace}/{plural.lower()}/{name}".rstrip("/")


class Kube:
    def __init__(self, api: client.ApiClient) -> None:
        self._api = api

    async def get(self, where: str) -> Manifest | None:
        return await self._if_it_exists("GET", where)

    async def items(self, where: str, **query: str) -> list[Manifest]:
        return list((await self._call("GET", where, None, query))["items"])

    async def create(self, manifest: Manifest) -> Manifest:
        where = path(manifest["kind"], manifest["metadata"]["namespace"])
        return await self._call("POST", where, manifest, {"fieldValidation": "Strict"})

    async def replace(self, where: str, manifest: Manifest) -> None:
        await self._call("PUT", where, manifest)

    async def patch(self, where: str, patch: Manifest) -> None:
        await self._if_it_exists("PATCH", where, patch)

    async def delete(self, where: str, uid: str, grace: int | None = None) -> None:
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        await self._if_it_exists("DELETE", where, options | {"gracePeriodSeconds": grace})

    async def _if_it_exists(
        self, method: str, where: str, body: Manifest | None = None
    ) -> Manifest | None:
        try:
            return await self._call(method, where, body)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def _call(
        self, method: str, where: str, body: Manifest | None, query: dict[str, str] | None = None
    ) -> Manifest:
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = await self._api.param_serialize(
            method,
            where,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = await self._api.call_api(*request, _request_timeout=TIMEOUT_SECONDS)
        data = await response.read()
        if response.status < 300:
            return dict(json.loads(data))
        try:
            message = json.loads(data)["message"]
        except (ValueError, KeyError):  # from a proxy on the way
            message = f"{response.status} {response.reason}"
        raise ApiError(response.status, message)
