"""A script that runs a server, and ends its process group when the server or the agent has gone.

It is a process of its own because an agent that is killed outright can clean up nothing.
"""

import os
import signal
import subprocess
import sys
import threading
import time


def main(agent: int, command: list[str]) -> None:
    server = subprocess.Popen(command)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it must outlast the group that it ends
    waiting = threading.Thread(target=server.wait, daemon=True)
    waiting.start()
    while waiting.is_alive() and os.getppid() == agent:
        waiting.join(0.5)
    try:
        waiting.join(1)  # its input has closed, which asks it to exit
        os.killpg(0, signal.SIGTERM)
        waiting.join(1)
        print(f"[exit code {server.returncode}]", file=sys.stderr, flush=True)
    finally:
        os.closerange(0, 3)
        time.sleep(0.1)  # for its children to act on the signal
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
