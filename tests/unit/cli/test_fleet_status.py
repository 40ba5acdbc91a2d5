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


def test_a_closed_port_is_one_gap_and_not_every_agent_is_tried(laptop):
    for number in range(100):
        laptop.node(f"node-{number}")
    laptop.server.metrics.clear()
    answer = laptop.json("status -A")
    (gap,) = answer["couldNotCheck"]
    assert (answer["attention"], "port 9807" in gap) == ([], True)
    assert sum("proxy" in path for path, _ in laptop.server.requests) < 100


def test_a_few_closed_ports_do_not_hide_the_other_nodes(laptop):
    for number in range(100):
        laptop.node(f"node-{number:02}", FAILING)
    for number in range(50):
        del laptop.server.metrics[f"storage-node-{number:02}"]
    answer = laptop.json("status -A")
    assert (len(answer["attention"]), "50 of 100" in answer["couldNotCheck"][0]) == (50, True)


def test_a_throttled_request_is_made_again(laptop):
    laptop.node("a", FAILING)
    laptop.server.refusals = {"nodes": iter([429]), "proxy": iter([429])}
    assert reasons(laptop.json("status -A")) == [("a", "VolumeFailing")]


def test_one_cause_is_one_row_and_a_lifted_taint_is_not_quoted(laptop):
    series = 'findings{reason="DriverSocketMissing"} 1.0', 'ready{check="registered"} 0.0'
    node = laptop.node("a", *series, storage="CSI driver d is not ready: no socket.")
    laptop.event(node, "DriverSocketMissing", "No socket. Taint k stays.", kind="Node")
    (row,) = laptop.json("status -A")["attention"]
    assert (row["reason"], row["message"]) == (
        "StorageNotReady",
        "CSI driver d is not ready: no socket.",
    )


def test_a_node_with_no_free_slot_is_shown_and_needs_no_attention(laptop):
    full = 'volume_slots_used{driver="d"} 2.0', 'volume_slots_limit{driver="d"} 2.0'
    laptop.node("a", *full, "pod_slots_used 5.0", "pod_slots_limit 110.0")
    result = laptop.run("status -A --exit-code")
    assert "a VolumeLimitReached 2 of 2 volume slots of driver d" in " ".join(result.output.split())
    assert (result.exit_code, laptop.json("status -A")["attention"]) == (0, [])


def test_slots_across_the_fleet_need_no_agent_and_no_request_for_each_claim(laptop):
    laptop.node("roomy", limit=25)
    laptop.node("full", limit=3)
    laptop.node("crowded", pods="2")
    laptop.server.metrics.clear()
    for name in "wxyz":
        laptop.claim(name)
    laptop.pod("one", "x", node="full")
    laptop.pod("shares", "x", node="full")
    laptop.pod("starting", "y", node="full", state="waiting")
    laptop.attachment("z", "full", attached=True)
    laptop.pod("other", "w", node="roomy")
    laptop.pod("done", "z", node="roomy")["status"]["phase"] = "Succeeded"
    lines = laptop.run("status --slots").stdout.splitlines()
    assert [line.split() for line in lines[:4]] == [
        ["NODE", "PODS", "DRIVER", "VOLUMES", "MOUNTED"],
        ["full", "4/110", "disk.csi.test", "3/3", "team/x"],
        ["crowded", "1/2", "disk.csi.test", "0", "-"],
        ["roomy", "2/110", "disk.csi.test", "1/25", "team/w"],
    ]
    assert len(laptop.server.requests) == 6


def test_a_volume_whose_mount_failed_earlier_is_not_listed_with_one_that_fails_now(laptop):
    counts = [f's3_publish_failures_total{{volume="pv-{name}"}} 3.0' for name in ("now", "earlier")]
    laptop.node("a", 'findings{reason="PublishFailed"} 1.0', *counts)
    for name, state in (("now", "waiting"), ("earlier", "running")):
        laptop.claim(name)
        laptop.pod(name, name, node="a", state=state)
    (row,) = laptop.json("status -A")["attention"]
    assert [volume["claim"] for volume in row["volumes"]] == ["team/now"]
