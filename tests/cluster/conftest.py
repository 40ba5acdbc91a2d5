"""A fresh lab for each test module, which may set `LAB = Options(...)`."""

import pytest

from hack.lab import images
from hack.lab.agent import AgentRelease
from hack.lab.cluster import start_lab
from hack.lab.diagnostics import diagnostics
from hack.lab.leftovers import leftovers
from hack.lab.waiting import wait_until
from tests.support import real_karpenter, sidecars

# Several labs run at once, and a long module that starts last would finish alone. A module that is
# in neither list runs between them.
LONGEST = (
    "fleet",
    "staged",
    "two_nodes",
    "healing",
    "chaos",
    "gate",
    "volumes",
    "identity",
    "continuity",
    "stuck_volumes",
    "claims",
    "pod_ends",
    "main_path",
)
SHORTEST = ("slots", "install", "lab", "releases", "image")


def pytest_collection_modifyitems(items):
    order = [*LONGEST, "", *SHORTEST]

    def place(item):
        if item.path.parent.name != "cluster":  # The VM's own tests are short, and go first.
            return -1
        name = item.path.stem.removeprefix("test_")
        return order.index(name if name in order else "")

    items.sort(key=place)


@pytest.fixture(scope="module")
def lab(request):
    with start_lab(getattr(request.module, "LAB", None)) as lab:
        request.module.running_lab = lab
        yield lab
        del request.module.running_lab


@pytest.fixture(scope="module")
def agent(request, lab):
    """The chart, installed with the module's `VALUES` and ready."""
    return AgentRelease(lab).install(getattr(request.module, "VALUES", None))


@pytest.fixture
def node_is_left_clean(lab, agent):
    """With this, a test also shows that nothing remains once its pods are deleted."""
    yield
    lab.delete_pods()
    wait_until(lambda: not leftovers(lab), "mounts, credentials and caches to go")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    lab = getattr(item.module, "running_lab", None)
    if report.failed and lab:
        report.sections.extend((f"lab: {title}", text) for title, text in diagnostics(lab))
    return report


def pytest_terminal_summary(terminalreporter):
    terminalreporter.line(f"The mountpoint backend here is {images.describe('mountpoint')}.")
    terminalreporter.line(sidecars.describe())
    terminalreporter.line(real_karpenter.describe())
