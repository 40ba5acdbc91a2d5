"""Wires the controller, and serves it until a signal comes."""

import os
import signal
from functools import partial
from typing import NoReturn

from agent import __version__
from agent.base import logs
from agent.controller.address import annotate
from agent.controller.provisioning import Provisioner
from agent.controller.service import ControllerService
from agent.controller.store import Stores
from agent.csi.plugin import serve_plugin
from agent.kube.client import Api
from agent.kube.kubeconfig import ConfigError
from agent.settings.controller import ControllerSettings
from agent.settings.option import SettingError
from agent.settings.s3 import VolumeSettings

log = logs.Log(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_GRACE = 2.0


def run(settings: ControllerSettings, volumes: VolumeSettings) -> NoReturn:
    logs.configure(settings.log_level, as_json=settings.log_format == "json")
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # Before any thread starts.
    stores = Stores(settings.ca_bundle, dict(volumes.policy.default_proxy))
    api = _api(settings.kubeconfig)
    listed = partial(api.items, "/api/v1/persistentvolumes") if api else None
    tell = partial(annotate, api) if api else None
    provisioner = Provisioner(volumes.policy, stores.open, listed)
    methods = ControllerService(volumes.driver_name, provisioner, tell).methods()
    try:
        server = serve_plugin(settings.endpoint, methods, _log_call)
    except OSError as error:
        raise SettingError(f"--endpoint: {error}") from error
    log.info("serving", version=__version__, driver=volumes.driver_name, socket=settings.endpoint)
    signal.sigwait(_STOP_SIGNALS)
    server.stop(_GRACE)
    log.info("stopped")
    os._exit(0)  # A deletion may still be at work. The next call for it carries on.


def _api(kubeconfig: str | None) -> Api | None:
    if not kubeconfig and "KUBERNETES_SERVICE_HOST" not in os.environ:
        log.warning("without --kubeconfig, a deletion cannot see whether another PV uses a folder")
        return None
    try:
        return Api(kubeconfig)
    except ConfigError as error:
        raise SettingError(f"--kubeconfig: cannot reach a cluster: {error}") from error


def _log_call(method: str, code: str, seconds: float) -> None:
    log.debug("answered a call", method=method, code=code, seconds=round(seconds, 3))
