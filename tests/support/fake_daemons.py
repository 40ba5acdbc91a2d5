"""Real Daemon objects with fake processes, for the decisions that need no mount."""

from msgspec.structs import replace

from agent.linux.processes import ProcessId
from agent.s3.credentials import Credentials
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.run import Run
from agent.s3.layout import DaemonFolder
from agent.s3.stored import Target, read_record
from hack.paths import REPO

RECORD = read_record(REPO / "tests/unit/s3/data/0.1.0/record-format-1.json")


class FakeProcess:
    def __init__(self, pid):
        self.id, self.alive = ProcessId(pid, 1, "boot"), True

    def wait(self, _):
        return not self.alive


class FakeConnection:
    def __init__(self):
        self.open, self.prolonged = True, 0

    def is_open(self):
        return self.open

    def close_after(self, _):
        pass

    def prolong(self):
        self.prolonged += 1

    def close(self):
        self.open = False


def new_daemon(folder):
    folder.mkdir(exist_ok=True)
    daemon = Daemon(DaemonFolder(folder, (folder / "cache",)), replace(RECORD, targets={}))
    daemon.offer = lambda *_: None  # The credentials' folder needs root.
    daemon.credentials = type("NoCredentials", (), {"drop": lambda *_: None})()
    daemon.save()
    return daemon


def start(daemon):
    """Give it a new serving run, whose device is its generation."""
    number = daemon.record.generation + 1
    run = Run(FakeProcess(number), daemon.folder.source(number), number, generation=number)
    run.connection = FakeConnection()
    daemon.began(run)
    return run


def attach(daemon, path, uid="uid"):
    with daemon.attach(path, Target(uid, None, False), Credentials("driver", {}, (), 0)) as run:
        return run


def die(daemon, run=None):
    run = run or daemon.run
    run.process.alive = False
    daemon.saw_exit(run, 10)
