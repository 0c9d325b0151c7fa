"""Kubernetes' timestamps as seconds since the epoch."""

from datetime import UTC, datetime


def parse(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def show(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
