import sys

from hack.lab.sandbox import run_in_sandbox

if sys.argv[1] == "sandbox":
    sys.exit(run_in_sandbox(sys.argv[2:]))
