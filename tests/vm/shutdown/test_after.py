"""The next boot. Only the store starts, as for a node that never comes back."""


def test_the_agent_stayed_until_every_closed_file_was_in_the_bucket(lasting, store):
    notes = lasting / "shutdown"
    closed, log = (notes / "ledger").read_text().split(), (notes / "agent.log").read_text()
    print(log, (notes / "kubelet.log").read_text(), sep="\n")
    pods, modes = ("ordinary", "critical"), ("direct", "staged")
    assert {f"{mode}/{pod}-last" for mode in modes for pod in pods} <= set(closed)
    assert [file for file in closed if store.get(*file.split("/")) != f"{file}\n".encode()] == []
    assert "delaying exit" in log
    assert "exiting anyway" not in log
