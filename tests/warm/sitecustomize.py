"""Spares the suite most of SGLang's import, which is that of torch and the like, and the same in every test.

Run as a program, this imports those once, and forks a process for each server that a command under test starts. As
`sitecustomize`, it hands such a server over. SGLang and radixspec are still imported afresh, from its own path.
"""

import json
import os
import resource
import socket
import sys

ADDRESS = "RADIXSPEC_TESTS_WARM"
LIBRARIES = """
    torch torch._dynamo torch._inductor.lowering torch.distributed.tensor torchvision triton
    transformers.processing_utils transformers.modeling_utils transformers.models.auto.modeling_auto
    transformers.models.auto.processing_auto
    compressed_tensors openai openai.types.responses fastapi aiohttp uvicorn requests jsonschema gguf zmq networkx
""".split()  # noqa: SIM905
LONGEST_MESSAGE = 1 << 20


def is_an_ordinary_server():
    """A test that sets a limit, or chooses the interpreter or its options, gets a process of its own."""
    return (
        "runner.server import main" in " ".join(sys.orig_argv)
        and os.environ.get(ADDRESS, "").partition(":")[2] == sys.prefix
        and (os.environ.get("PYTHONHASHSEED"), os.environ.get("CUDA_VISIBLE_DEVICES")) == ("0", "")
        and resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY
        and "TRITON_INTERPRET" not in os.environ
        and __debug__
    )


def hand_over():
    *_, code, descriptor = sys.orig_argv
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as warm:
        warm.connect(os.environ[ADDRESS].partition(":")[0])
        message = json.dumps([code, dict(os.environ), sys.path, os.getcwd()])  # noqa: PTH109
        socket.send_fds(warm, [message.encode()], [1, int(descriptor)])
        os.close(int(descriptor))
        warm.recv(1)
    os._exit(0)


def become_the_server(stub):
    message, (log, descriptor), *_ = socket.recv_fds(stub, LONGEST_MESSAGE, 2)
    code, environment, sys.path[:], folder = json.loads(message)
    os.setsid()
    if not os.fork():  # the command kills the process that it started, and this one passes that on
        os.close(descriptor)
        stub.recv(1)
        os.killpg(0, 9)
    for own in (1, 2):
        os.dup2(log, own)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["tempfile"].tempdir, sys.argv = None, ["-c", str(descriptor)]
    exec(code, {})


def serve(listener):
    import gc
    import signal
    import traceback

    gc.disable()
    for name in LIBRARIES:
        __import__(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as stub:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                try:
                    become_the_server(stub)
                except BaseException:
                    traceback.print_exc()
                os._exit(1)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
elif is_an_ordinary_server():
    hand_over()
