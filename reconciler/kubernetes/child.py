"""The program that delivery.py runs. It takes a batch on stdin, and answers on stdout, both in JSON.

It reads its files with the daemon's capabilities, because another user may own them. It drops every
capability before it runs a plugin or opens a connection.
"""

import ctypes
import json
import os
import sys
from contextlib import suppress
from typing import Any

PR_SET_NO_NEW_PRIVS = 38
CAPABILITY_VERSION_3 = 0x20080522


def drop_capabilities() -> None:
    """Without no_new_privs, root would get them back at the next execve (capabilities(7))."""
    libc = ctypes.CDLL(None, use_errno=True)
    header, empty_sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    if libc.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) or libc.capset(header, empty_sets):
        raise OSError(ctypes.get_errno(), f"cannot drop capabilities: {os.strerror(ctypes.get_errno())}")


def listed_pods(pod_logs: str) -> set[str]:
    """Each pod has a NAMESPACE_NAME_UID log directory, which confirms the names from the runtime."""
    with suppress(OSError):
        return {name for name in os.listdir(pod_logs) if name.count("_") == 2}
    return set()


def main(batch: dict[str, Any]) -> dict[str, object]:
    # The imports are most of the work, and a repair must get the CPU first.
    os.nice(19)
    from reconciler.base.errors import UnreadableError
    from reconciler.kubernetes import client, kubeconfig

    rejections, problem, retry_after = [], "", 0.0
    try:
        listed = listed_pods(batch["pod_logs"])
        with kubeconfig.explained(batch["kubeconfig"]):
            context = kubeconfig.read(batch["kubeconfig"])
            drop_capabilities()
            api = client.connect(kubeconfig.with_plugin(context), batch["seconds"])
        if not batch["events"]:
            client.check_permissions(api)
        for body, is_created in batch["events"]:
            if listed and "{namespace}_{name}_{uid}".format_map(body["involvedObject"]) not in listed:
                rejections.append(f"{batch['pod_logs']} has no pod with that name and UID")
            else:
                rejections.append(client.write(api, body, is_created=is_created))
    except client.RefusedError as error:
        problem, retry_after = str(error), error.retry_after
    except UnreadableError as error:
        problem = str(error)
    except Exception as error:
        # A library's own message might quote a secret.
        problem = f"unexpected {type(error).__name__} while writing Events"
    return {"rejections": rejections, "problem": problem, "retry_after": retry_after}


if __name__ == "__main__":
    json.dump(main(json.load(sys.stdin)), sys.stdout)
