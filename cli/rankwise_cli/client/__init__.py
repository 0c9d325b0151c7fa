"""A typed client for TrainingJobs, which the command line uses too."""

from rankwise_cli.client.code import Archive, pack
from rankwise_cli.client.jobs import Client
from rankwise_cli.client.log_lines import Line
from rankwise_cli.client.revisions import Revised
from rankwise_cli.client.transfer import Copy
from rankwise_cli.errors import ClusterError, InputError
from rankwise_cli.manifests.overrides import Overrides
from rankwise_operator.api.job import TrainingJob

__all__ = [
    "Archive",
    "Client",
    "ClusterError",
    "Copy",
    "InputError",
    "Line",
    "Overrides",
    "Revised",
    "TrainingJob",
    "pack",
]
