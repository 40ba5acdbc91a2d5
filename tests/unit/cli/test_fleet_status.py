"""`status` from a laptop."""

import itertools

FAILING = 'findings{reason="VolumeFailing"} 1.0'


def reasons(answer):
    return [(row["node"], row["reason"]) for row in answer["attention"]]


def test_the_agents_labels_do_not_make_a_pod_an_agent(laptop):
    laptop.node("a")
    laptop.agent("a", "team", FAILING)
    answer = laptop.json("status -A")
    assert (answer["agents"], answer["attention"], answer["couldNotCheck"]) == (1, [], [])
    assert not [path for path, _ in laptop.server.requests if "/team/" in path]


def test_without_the_right_to_read_bindings_only_kube_system_is_trusted(laptop):
    laptop.server.refusals["clusterrolebindings"] = itertools.repeat(403)
    laptop.node("a", FAILING)
    answer = laptop.json("status -A")
    assert (answer["agents"], answer["attention"]) == (None, [])
    assert "--agent-namespace" in answer["couldNotCheck"][0]
    assert reasons(laptop.json("status -A --agent-namespace storage")) == [("a", "VolumeFailing")]

    laptop.agent("a", "kube-system")
    answer = laptop.json("status -A")
    assert (answer["agents"], answer["couldNotCheck"]) == (1, [])
