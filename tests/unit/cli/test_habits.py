"""The plugin reads its arguments and the kubeconfig as kubectl does."""

import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import yaml

EXEC = {"apiVersion": "client.authentication.k8s.io/v1"}


@pytest.fixture(autouse=True)
def web(laptop):
    laptop.node("a")
    laptop.claim("data")
    return laptop.pod("web", "data", node="a")


def test_the_first_kubeconfig_of_a_list_chooses_the_context(laptop):
    (laptop.folder / "empty").touch()
    files = [laptop.folder / "absent", laptop.folder / "empty"]
    files += [laptop.kubeconfig("prod"), laptop.kubeconfig("dev")]
    laptop.env["KUBECONFIG"] = os.pathsep.join(map(str, files))
    for flags, context in (("", "prod"), ("--context dev", "dev")):
        assert f"Context {context}." in laptop.run(f"status -A {flags}").output
        assert laptop.server.requests[-1][1]["Authorization"] == f"Bearer {context}"
    assert "it has prod, dev" in laptop.run("status -A --context typo").output


def test_a_relative_path_is_relative_to_its_kubeconfig(laptop):
    (laptop.folder / "token").write_text("from-a-file\n")
    laptop.kubeconfig("prod", tokenFile="token")
    laptop.run("status -A")
    assert laptop.server.requests[-1][1]["Authorization"] == "Bearer from-a-file"


@pytest.mark.parametrize(
    ("flags", "user", "groups"),
    [("", "reader", ["one", "two"]), ("--as me --as-group mine", "me", ["mine"])],
)
def test_every_request_impersonates_whom_kubectl_would(laptop, flags, user, groups):
    laptop.kubeconfig("prod", token="t", **{"as": "reader", "as-groups": ["one", "two"]})
    assert laptop.run(f"status -A {flags}").exit_code == 0
    for _, headers in laptop.server.requests:
        assert (headers["Impersonate-User"], headers.get_all("Impersonate-Group")) == (user, groups)


def test_a_failed_login_is_an_error_and_nothing_is_asked_anonymously(laptop):
    script = "echo your session has expired >&2; exit 1"
    laptop.kubeconfig("prod", exec=EXEC | {"command": "sh", "args": ["-c", script]})
    result = laptop.run("status -A")
    assert (result.exit_code, laptop.server.requests) == (2, [])
    assert "context prod" in result.output
    assert "your session has expired" in result.output


@pytest.mark.parametrize("text", ["[", "words", "contexts: 3", "contexts: [{}]", "- secret"])
def test_a_broken_kubeconfig_is_named_and_not_quoted(laptop, text):
    (laptop.folder / "prod").write_text(text)
    result = laptop.run("status -A")
    assert (result.exit_code, "not a valid kubeconfig" in result.output) == (2, True)
    assert "secret" not in result.output


def test_a_refusal_names_the_context(laptop):
    laptop.server.refusals["nodes"] = iter([401])
    assert "context prod: HTTP 401" in laptop.run("status -A").output


@pytest.mark.parametrize(
    "arguments",
    [
        "explain web",
        "explain pod/web",
        "explain pods web",
        "explain PO/web -nteam",
        "explain team/web",
        "explain web -n team",
        "-n team explain web",
        "--context prod --namespace=team explain web",
    ],
)
def test_ways_to_name_a_pod(laptop, arguments):
    assert laptop.first_line(arguments).startswith("The storage of pod team/web is fine")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-n status explain web", "there is no pod status/web"),
        ("-n controller explain web", "there is no pod controller/web"),
        ("explain team/web -n other", "names two namespaces"),
        ("explain deploy/web", "pod/NAME, pvc/NAME or node/NAME"),
        ("explain deploy web", "pod/NAME, pvc/NAME or node/NAME"),
        ("explain pvc/none", "there is no claim team/none"),
        ("explain node/none", "there is no node none"),
    ],
)
def test_a_wrong_name_is_told_how_it_was_read(laptop, arguments, words):
    result = laptop.run(arguments)
    assert (result.exit_code != 0, words in result.output) == (True, True), result.output


def test_plain_status_shows_the_cluster(laptop):
    assert "Nodes: 1. Agents: 1." in laptop.run("status").output


@pytest.mark.parametrize("command", ["status", "status --slots", "explain web"])
def test_yaml_has_what_json_has(laptop, command):
    assert yaml.safe_load(laptop.run(f"{command} -o yaml").stdout) == laptop.json(command)


def test_the_exit_code_on_request(laptop):
    def codes():
        return [laptop.run(f"status {flag}").exit_code for flag in ("", "--exit-code")]

    assert codes() == [0, 0]
    laptop.server.metrics.clear()
    assert codes() == [0, 4]
    laptop.node("b", storage="It is down.")
    assert codes() == [0, 3]


def test_watch_prints_only_changes_and_outlasts_an_outage(laptop, monkeypatch):
    def stop():
        raise KeyboardInterrupt

    steps = [
        lambda: None,
        lambda: laptop.server.refusals.update(nodes=iter([500])),
        lambda: laptop.node("b"),
        stop,
    ]
    monkeypatch.setattr("agent.cli.output.sleep", lambda _: steps.pop(0)())
    result = laptop.run("status --watch")
    assert [result.stdout.count(f"Nodes: {count}.") for count in (1, 2)] == [1, 1]
    assert "HTTP 500" in result.stderr


@pytest.fixture
def kubectl(laptop):
    """Stands in for kubectl, and gives the arguments of each call."""
    program, log = laptop.folder / "kubectl", laptop.folder / "calls"
    note = f"print(json.dumps(sys.argv[1:]), file=open({str(log)!r}, 'a'))"
    program.write_text(f"#!{sys.executable}\nimport json, sys\n{note}\n")
    program.chmod(0o755)
    log.touch()
    laptop.env["PATH"] = str(laptop.folder)
    return lambda: [" ".join(json.loads(line)) for line in log.read_text().splitlines()]


@pytest.mark.parametrize(
    ("arguments", "forwarded"),
    [
        ("replace pv-data", "replace -- pv-data"),
        ("replace pvc/data", "replace -- pv-data"),
        ("replace --outdated --node a", "replace --outdated --"),
        ("discard pv/pv-data --yes --folder=-x", "discard --yes --folder=-x -- pv-data"),
        ("status --node a -o line", "status --output=line --"),
        ("explain pvc/data --node a", "explain --namespace=team -- pvc/data"),
    ],
)
def test_a_command_for_a_node_runs_in_its_agent(laptop, kubectl, arguments, forwarded):
    laptop.agent("a", "team")
    assert laptop.run(arguments).exit_code == 0
    (call,) = kubectl()
    assert call.startswith("--context=prod exec --namespace=storage storage-a --container=agent")
    assert call.endswith(f" -- csi-node-agent {forwarded}")


def test_a_volume_on_two_nodes_is_replaced_on_both_and_discarded_on_neither(laptop, kubectl):
    laptop.node("b")
    laptop.pod("other", "data", node="b")
    assert "--node: a, b" in laptop.run("discard pv-data --yes").output
    assert "give --node" in laptop.run("replace --all").output
    assert kubectl() == []
    laptop.run("replace pv-data")
    assert [call.split()[3] for call in kubectl()] == ["storage-a", "storage-b"]


def test_late_files_on_one_node_never_get_another_nodes_files_discarded(laptop, kubectl):
    laptop.node("b")
    laptop.late_files("data", "b")
    assert "--node: a, b" in laptop.run("discard pvc/data --yes").output
    assert kubectl() == []


def test_watching_a_node_leaves_no_loop_running_in_its_agent(laptop, kubectl, monkeypatch):
    """A command that `kubectl exec` started goes on when its user presses Ctrl-C."""
    with (laptop.folder / "kubectl").open("a") as program:
        program.write("print(json.dumps({'node': 'a', 'checks': {}, 'findings': []}))\n")
    monkeypatch.setattr("agent.cli.output.sleep", Mock(side_effect=[None, KeyboardInterrupt]))
    said = laptop.run("status --node a --watch -o line").stdout
    assert [call.partition(" -- ")[2] for call in kubectl()] == [
        "csi-node-agent status --output=json --"
    ] * 2
    assert said.count("a agent=ready") == 1


@pytest.mark.parametrize(
    ("words", "want"),
    [
        (["ex"], "explain"),
        (["explain", "w"], "web"),
        (["-n", "storage", "explain", "s"], "storage-a"),
        (["explain", "pvc/"], "pvc/data"),
        (["status", "--node", ""], "a"),
        (["status", "--context", ""], "prod"),
        (["status", "-o", "y"], "yaml"),
    ],
)
def test_completion(laptop, words, want):
    script = "from agent.cli import complete; complete()"
    said = subprocess.check_output([sys.executable, "-c", script, *words], env=laptop.env)
    assert [line.split("\t")[0] for line in said.decode().splitlines()] == [want, ":4"]
