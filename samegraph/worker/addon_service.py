"""The base of the services that may need an add-on: a package from outside their Python."""

import sys
import sysconfig
from importlib.util import find_spec

from samegraph.ipc import protocol


class AddonService(protocol.AddonService):
    """Implements `protocol.AddonService`."""

    def lacks(self, module: str) -> str | None:
        return None if find_spec(module) else f"{sysconfig.get_config_var('SOABI')}"

    def add_import_path(self, folder: str) -> None:
        sys.path.append(folder)
