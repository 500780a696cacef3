"""The port's waits and limits, and a credential that hangs."""

import os
import time

from . import around, patch, replace


@patch
def quick_rotation():
    from reconciler.daemon import credentials

    replace(credentials, POLL=0.02)


@patch
def limits(**values):
    from reconciler.daemon import server

    replace(server, **values)


@patch
def hung_credentials(flag):
    """No credential can be read for as long as that file exists."""
    from reconciler.daemon import credentials

    @around(credentials, "read_edited")
    def read(real, *arguments):
        while os.path.exists(flag):
            time.sleep(0.01)
        return real(*arguments)


@patch
def held_handshakes(flag):
    """A handshake blocks its thread, and says "held", for as long as that file exists."""
    import ssl

    @around(ssl.SSLObject, "do_handshake")
    def do_handshake(real, self):
        while os.path.exists(flag):
            os.write(2, b"held\n")
            time.sleep(0.01)
        real(self)
