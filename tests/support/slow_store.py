"""Makes the proxy, and so a store on loopback, as slow as a distant one."""

import threading

LATENCY = 0.03


def throttle(proxy, rate):
    """Each request waits out the latency, and its bytes go at this many a second. A reply flows, as S3's does."""

    def rule(request):
        passed = threading.Event()
        threading.Timer(LATENCY + request.size / rate, passed.set).start()
        return passed

    proxy.rule = rule
    proxy.reply_rate = rate
