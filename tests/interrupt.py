"""interrupt.py SCRIPT FUNCTION CALL SIGNAL FLAGS...: run a script, and signal it at that call of that function."""

import importlib
import operator
import os
import signal
import sys
import time

name, function, call, number, *sys.argv[1:] = sys.argv[1:]
script = importlib.import_module(name)
path, _, attribute = function.rpartition(".")
owner = operator.attrgetter(path)(script) if path else script
original, calls = getattr(owner, attribute), 0


def signalling(*args, **kwargs):
    global calls
    calls += 1
    if calls == int(call):
        time.sleep(0.2)  # let TensorBoard's thread write what the kill would otherwise hide
        os.kill(os.getpid(), getattr(signal, number))
    return original(*args, **kwargs)


signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job ignores
setattr(owner, attribute, signalling)
script.main()
