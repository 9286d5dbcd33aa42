import importlib
import json
import os
import sys

from elbowroom._doctor.probe_process import MARK

for facts in importlib.import_module(f"{__package__}.{sys.argv[1]}").probe(**json.loads(sys.argv[2])):
    print(f"{MARK}{json.dumps(facts)}", flush=True)
os._exit(0)  # a faulty driver may hang in its own teardown
