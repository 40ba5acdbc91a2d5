"""The gRPC adapter: CSI and kubelet registration, as client and as server."""

import os

# grpcio reads these once, on import. With its fork handlers on, starting a process during a
# live call can hang or fail.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
