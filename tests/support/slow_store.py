"""A rule for the proxy that makes a store on loopback as slow as a distant one."""

import re
import threading

LATENCY = 0.03


def throttled(rate):
    """Each request is held for the latency, and for as long as its bytes take at this many a second."""

    def rule(request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        wanted = re.search(r"(\d+)-(\d+)", headers.get("range", ""))
        size = request.size + (int(wanted[2]) - int(wanted[1]) if wanted else 0)
        passed = threading.Event()
        threading.Timer(LATENCY + size / rate, passed.set).start()
        return passed

    return rule
