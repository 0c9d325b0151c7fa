"""The errors that a command reports in plain words, with exit code 2 and no traceback."""


class InputError(Exception):
    """The user has something to correct. Each argument is one problem with its remedy."""

    def __str__(self) -> str:
        return "\n".join(self.args)


class NoCluster(InputError):
    """No kubeconfig names a current context, and the CLI is not running in a pod."""


class ClusterError(Exception):
    """A request to the cluster failed.

    `status` is the API server's HTTP status, or 0 if it gave none.
    """

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def may_pass(self) -> bool:
        """Whether the error may be temporary, so that the request is worth repeating.

        That includes 401 and 403: an API server that is starting may briefly refuse what it
        allowed before.
        """
        return self.status in (0, 401, 403, 429) or self.status >= 500
