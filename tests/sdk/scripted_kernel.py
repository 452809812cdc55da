"""A kernel whose cells are JSON lists of `[type, content]` messages to send, in that order.

A third item makes the message answer some other request.
"""

import json
import sys
import time
from pathlib import Path

import zmq
from jupyter_client.session import Session

settings = json.loads(Path(sys.argv[-1]).read_text())
session, context, poller = Session(key=settings["key"].encode()), zmq.Context(), zmq.Poller()


def bind(name, kind):
    socket = context.socket(kind)
    socket.bind(f"tcp://{settings['ip']}:{settings[f'{name}_port']}")
    if kind == zmq.ROUTER:
        poller.register(socket, zmq.POLLIN)
    return socket


iopub, shell, control = bind("iopub", zmq.PUB), bind("shell", zmq.ROUTER), bind("control", zmq.ROUTER)
while True:
    socket = poller.poll()[0][0]
    client, request = session.recv(socket, mode=0)
    if request["msg_type"] == "shutdown_request":
        break
    if request["msg_type"] == "execute_request":
        script = json.loads(request["content"]["code"])
    else:
        script = [["kernel_info_reply", {"protocol_version": "5.3"}], ["status", {"execution_state": "idle"}]]
    for kind, content, *stray in script:
        parent = session.msg("execute_request") if stray else request
        if kind.endswith("_reply"):
            session.send(socket, kind, content, parent, client)
        else:
            session.send(iopub, kind, content, parent)
        # Nothing else orders messages that leave by two sockets.
        time.sleep(0.02)
