"""Sets up the operator's own log, in which each line names the job that it is about."""

import logging
from enum import StrEnum

from pythonjsonlogger.json import JsonFormatter

from rankwise_operator.controller.queue import CURRENT_JOB


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def set_up(form: LogFormat, debug: bool) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(_name_the_job)
    if form == LogFormat.JSON:
        fields = ["levelname", "message", "job"]
        handler.setFormatter(
            JsonFormatter(fields, rename_fields={"levelname": "level"}, timestamp="time")
        )
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(job)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("rankwise_operator").setLevel(logging.DEBUG if debug else logging.INFO)


def _name_the_job(record: logging.LogRecord) -> bool:
    record.job = str(CURRENT_JOB.get() or "-")
    return True
