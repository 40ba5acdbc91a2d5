"""Cluster DNS. There is no kube-proxy, so every Service that the lab names is the node itself."""

from hack.lab import tools
from hack.lab.machine import Machine
from hack.lab.network import DNS_IP, NODE_IP

_COREFILE = """. {{
    bind {address}
    template IN A svc.cluster.local {{
        match ^[^.]+[.]{namespace}[.]svc[.]cluster[.]local[.]$
        answer "{{{{ .Name }}}} 60 IN A {node}"
        fallthrough
    }}
    template ANY ANY svc.cluster.local {{
        match ^[^.]+[.]{namespace}[.]svc[.]cluster[.]local[.]$
        rcode NOERROR
        fallthrough
    }}
    template ANY ANY . {{
        rcode NXDOMAIN
    }}
}}
"""
NAMESPACE = "lab"


def service_name(name: str) -> str:
    """A Service's DNS name. Any such name resolves to the node, where a test can listen."""
    return f"{name}.{NAMESPACE}.svc.cluster.local"


def start(machine: Machine) -> None:
    tools.require("coredns")
    corefile = machine.folder / "Corefile"
    corefile.write_text(_COREFILE.format(address=DNS_IP, namespace=NAMESPACE, node=NODE_IP))
    machine.spawn("coredns", "-conf", corefile)
