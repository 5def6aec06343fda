"""The program that hosts llama.cpp: settings in on stdin, the server's address out on stdout.

It is a process of its own because llama.cpp writes to the terminal, aborts on a bad file and cannot
be interrupted while it reads a prompt. It ends when stdin closes, so it never outlives its parent.
"""

import json
import os
import sys
import threading


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent).start()
    reply = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        import xllamacpp

        params = xllamacpp.CommonParams()
        params.model.path = settings.pop("path")
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = settings.pop("threads")
        for name, value in settings.items():
            setattr(params, name, value)
        server = xllamacpp.Server(params)
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    print(server.listening_address, file=reply, flush=True)
    threading.Event().wait()


def _exit_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main()
