"""A job's `spec.checkpoint`."""

from pydantic import Field, field_validator

from rankwise.protocol.config import CheckpointConfig
from rankwise_operator.api.base import MAX_INT, Model
from rankwise_operator.api.folders import check_folder, folder_field


class Checkpointing(Model):
    path: str | None = folder_field("checkpoint.path")
    """Adds checkpoints. It is a folder on a volume that all nodes share, in which the job makes a
    folder of its own: `status.checkpoint.path`. Deleting the job does not delete that. The path
    must be absolute, except in local mode, where it starts from the current folder."""
    every_seconds: int = Field(default=CheckpointConfig.every_seconds, ge=1, le=MAX_INT)
    """How often a checkpoint is written, in the background. A planned stop writes one more."""
    keep: int = Field(default=CheckpointConfig.keep, ge=1, le=MAX_INT)
    """How many of the job's latest checkpoints are kept."""
    start_from: str | None = folder_field("checkpoint.from")
    """An earlier job's `status.checkpoint.path`, or one checkpoint in it, to start from while this
    job has nothing of its own. It is only read. Like `path`, it must be absolute on a cluster."""

    _are_folders = field_validator("path", "start_from")(check_folder)
