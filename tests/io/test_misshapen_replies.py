"""A greeting or a witness of the wrong shape is an error that names the node."""

import pytest

import ffscan
from ffscan.state._replies import MalformedReplyError
from tests.support.mock import answering


@pytest.mark.parametrize("hello", [[b"mode"], [[b"mode"], b"standalone"], [b"mode", 1]])
def test_a_misshapen_hello(hello):
    def answer(name, *_):
        return hello if name == b"HELLO" else Exception("ERR unknown command")

    with answering(answer) as port, pytest.raises(MalformedReplyError, match=f":{port} "):
        list(ffscan.scan_keys(f"redis://127.0.0.1:{port}"))


@pytest.mark.parametrize("length", [0, 1, 2, 9])
def test_a_transaction_with_too_few_or_too_many_results(length):
    def answer(name, *_):
        listing = b"a 127.0.0.1:%d@1 myself,master - 0 0 1 connected 0-16383\n" % port
        results = [listing, b"cluster_state:ok", *[b""] * 7]
        return results[:length] if name == b"EXEC" else listing

    with answering(answer) as port, pytest.raises(ffscan.ServerError, match=f":{port} .*results"):
        list(ffscan.scan_keys(f"redis://127.0.0.1:{port}"))
