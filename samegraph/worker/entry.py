"""The script that a worker runs: `entry.py SERVICE CHANNEL_FD`, or `entry.py HELPER ARGUMENT`.

It imports samegraph from its file path. Putting the parent's site-packages on `sys.path` would leak
the parent's NumPy into a framework that needs another version.
"""

import faulthandler
import os
import pickle
import subprocess
import sys
import traceback
from contextlib import suppress
from importlib import import_module, util
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Thread
from typing import cast


def start_helper(plugin: str, argument: str) -> None:
    """Run the plug-in's `main(argument)` in a helper process, which ends with this worker.

    If the helper ends first, so does the worker. MXNet starts its parameter server and scheduler
    this way, with the role as `argument`.
    """
    helper = subprocess.Popen([sys.executable, "-P", "-u", __file__, plugin, argument])

    def follow() -> None:
        print(f"the {argument} ended with code {helper.wait()}", flush=True)
        os._exit(1)

    Thread(target=follow, daemon=True).start()


def _load_samegraph() -> None:
    spec = util.spec_from_file_location("samegraph", Path(__file__).parent.parent / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["samegraph"] = util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["samegraph"])


def _as_failure(error: Exception) -> Exception:
    """Convert an error to one of samegraph's types, as the parent cannot import a framework's."""
    from samegraph import errors
    from samegraph.worker.out_of_memory import is_out_of_memory

    if isinstance(error, errors.Failure):
        # A plug-in may raise a subclass of its own, so take the nearest class that `errors` has.
        own = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return cast(Exception, own(str(error)))
    kind = errors.OutOfMemory if is_out_of_memory(error) else errors.Failure
    return kind(errors.summary(error))


def _serve(service_module: str, descriptor: int) -> None:
    from samegraph.ipc.messages import encode
    from samegraph.plugins import load_plugin

    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)
    service = None
    while True:
        message = channel.recv_bytes()
        try:
            service = service or load_plugin(service_module).Service()
            reply = encode(pickle.loads(message).apply_to(service))
        except Exception as error:
            traceback.print_exc()
            reply = encode(_as_failure(error))
        channel.send_bytes(reply)


if __name__ == "__main__":
    faulthandler.enable()
    # Ask the kernel to kill this worker first when memory runs out, before any other program.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    _load_samegraph()
    # A number is the descriptor of a worker's channel. Anything else comes from `start_helper`.
    if sys.argv[2].isdecimal():
        _serve(sys.argv[1], int(sys.argv[2]))
    else:
        import_module(f"samegraph.{sys.argv[1]}").main(sys.argv[2])
