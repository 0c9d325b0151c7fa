"""What the cluster's admin has chosen for every job, in the chart's values."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from rankwise_operator.api.base import Manifest, Model
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.plan import names
from rankwise_operator.plan.profiles import ProfileError, Profiles
from rankwise_operator.plan.template import COORDINATOR_PORT


class NetworkPolicyConfig(Model):
    """The chart's `networkPolicy`."""

    enabled: bool = False
    allow_from: list[Manifest] = []


@dataclass(frozen=True)
class ClusterConfig:
    """The chart's values that shape a job's objects. The operator reads them once, at its start."""

    profiles: Profiles = Profiles()
    policy_config: NetworkPolicyConfig = NetworkPolicyConfig()
    namespace: str = "rankwise"  # the operator's own

    @classmethod
    def from_values(cls, values: Any) -> "ClusterConfig":
        """Raises `ProfileError` if the values are malformed."""
        profiles = Profiles.from_values(values)
        try:
            policy_config = NetworkPolicyConfig.model_validate(values.get("networkPolicy") or {})
        except ValidationError as error:
            found = "; ".join(
                f"{problem['msg']}: {problem['input']!r}" for problem in error.errors()
            )
            raise ProfileError(f"networkPolicy: {found}") from None
        return cls(profiles, policy_config, str(values.get("releaseNamespace") or cls.namespace))

    def network_policy(self, job: TrainingJob) -> Manifest | None:
        """The job's NetworkPolicy, if the admin has enabled those.

        It admits the job's own pods and `allowFrom` on any port, and the operator on the
        coordinator's.
        """
        if not self.policy_config.enabled:
            return None
        own = {"matchLabels": {names.UID_LABEL: names.uid(job)}}
        operator = {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.namespace}},
            "podSelector": {"matchLabels": {"app.kubernetes.io/name": "rankwise"}},
        }
        ingress = [
            {"from": [{"podSelector": own}, *self.policy_config.allow_from]},
            {"from": [operator], "ports": [{"port": COORDINATOR_PORT}]},
        ]
        return {
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": names.metadata(job, names.lasting_name(job)),
            "spec": {"podSelector": own, "policyTypes": ["Ingress"], "ingress": ingress},
        }
