"""A user of the cluster at the command line."""

import json
import signal
import subprocess

from tests.support.waiting import until


class User:
    """Has one role in one namespace, a kubeconfig, and a project folder in which commands run.

    Calling a user runs `rankwise` with the given arguments.
    """

    def __init__(self, ns, folder, role="edit"):
        self.ns, self.folder, self.config = ns, folder / "project", folder / f"{role}.kubeconfig"
        self.folder.mkdir(exist_ok=True)
        self._started = []
        ns.kubectl("create", "serviceaccount", role)
        account = f"--serviceaccount={ns.name}:{role}"
        ns.kubectl("create", "rolebinding", role, f"--clusterrole={role}", account)
        self.log_in(ns.kubectl("create", "token", role).stdout.strip())

    def log_in(self, token):
        flags = "--minify", "--flatten", "--output=json"
        config = json.loads(self.ns.cluster.kubectl("config", "view", *flags).stdout)
        config["users"][0]["user"] = {"token": token}
        config["contexts"][0]["context"]["namespace"] = self.ns.name
        self.config.write_text(json.dumps(config))

    @property
    def shell(self):
        """The prefix that makes a command run as this user, in the project folder."""
        return ["env", "-C", str(self.folder), f"KUBECONFIG={self.config}"]

    def run(self, *command, code=0, stdin=None):
        done = self.ns.cluster.run(*self.shell, *command, check=False, stdin=stdin)
        assert done.returncode == code, f"{command}\n{done.stdout}{done.stderr}"
        return done

    def __call__(self, *arguments, **options):
        return self.run("rankwise", *arguments, **options)

    def data(self, *arguments):
        """Runs `rankwise` with `-o json`, and returns the parsed output."""
        return json.loads(self(*arguments, "-o", "json").stdout)

    def start(self, *arguments):
        """Starts `rankwise` in the background."""
        log = self.folder.parent / f"{len(self._started)}.log"
        self._started.append(Session([*self.ns.cluster.prefix, *self.shell], arguments, log))
        return self._started[-1]

    def close(self):
        for session in self._started:
            session.process.kill()
            session.process.wait()


class Session:
    """A `rankwise` command that runs in the background, and writes its output to a file."""

    def __init__(self, prefix, arguments, log):
        self._log = log
        with log.open("w") as output:
            # A test run in the background of a shell would pass on an ignored SIGINT.
            command = [*prefix, "env", "--default-signal=INT", "rankwise", *arguments]
            self.process = subprocess.Popen(command, stdout=output, stderr=output)

    @property
    def output(self):
        return self._log.read_text()

    def says(self, text, times=1):
        until(lambda: self.output.count(text) >= times, 120, lambda: self.output)
        return self

    def ends(self, code=0):
        assert self.process.wait(120) == code, self.output
        return self.output

    def ctrl_c(self):
        self.process.send_signal(signal.SIGINT)
        return self.ends(130)
