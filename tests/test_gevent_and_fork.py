"""Where ffscan's threads cannot run, it says why. Each case is a program of its own."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.servers import fill

PRELUDE = """
import asyncio, contextlib, os, signal, sys, trio, ffscan, ffscan.aio
url = sys.argv[1]

@contextlib.contextmanager
def reported():
    try:
        yield
    except ffscan.Error as error:
        print(error, flush=True)

def is_child():
    '''Fork. The parent goes on once the child has ended well.'''
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return False
    signal.alarm(10)  # A child that hangs must not outlive the test.
    return True
"""


def lines_of(server, program, first=""):
    """What the program prints. It must end well, with nothing on its standard error."""
    source = first + PRELUDE + textwrap.dedent(program)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", source, server.url]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def are_about_gevent(lines):
    return [("gevent has monkey-patched" in line and "not patched" in line) for line in lines]


def are_about_fork(lines):
    return [("inherited through fork" in line and "open a new one" in line) for line in lines]


@pytest.mark.parametrize("patch", ["all", "thread", "queue", "socket", "select"])
def test_gevent_is_named_by_the_blocking_calls_and_under_asyncio(server, patch):
    """Each entry point that would start a thread raises an error with the cause and the cure."""
    program = """
        async def connect():
            async with ffscan.aio.connect(url):
                pass
        with reported():
            list(ffscan.scan_keys(url))
        with reported():
            list(ffscan.scan_pages(url))
        with reported():
            asyncio.run(connect())
        with reported():
            asyncio.run(ffscan.aio.run_scanners(ffscan.Config(url, cycles=1)))
    """
    first = f"from gevent import monkey; monkey.patch_{patch}()"
    assert are_about_gevent(lines_of(server, program, first)) == [True] * 4


def test_gevent_is_named_under_trio(server):
    """Where the patching lets Trio start at all, its entry points raise the same error."""
    program = """
        async def main():
            with reported():
                async with ffscan.connect(url):
                    pass
            with reported():
                await ffscan.run_scanners(ffscan.Config(url, cycles=1))
        trio.run(main)
    """
    first = "from gevent import monkey; monkey.patch_all(thread=False, select=False)"
    assert are_about_gevent(lines_of(server, program, first)) == [True] * 2


def test_gevent_that_has_patched_nothing_is_no_obstacle(server):
    """Importing gevent is not taken for patching."""
    fill(server, 3)
    program = "print(len(set(ffscan.scan_keys(url))))"
    assert lines_of(server, program, "import gevent.monkey") == ["3"]


def test_a_trio_that_cannot_start_gives_its_own_error_alone(server):
    """Closing a bridge that never started adds no AttributeError."""
    program = """
        import resource
        keys = ffscan.scan_keys(url)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try:
            next(keys)
        except OSError as error:
            print(error.strerror)
    """
    assert lines_of(server, program) == ["Too many open files"]


def test_an_iterator_that_was_begun_before_a_fork(server):
    """It raises in the child, which can begin another. The parent's goes on, on its one socket."""
    fill(server, 1000)
    program = """
        used, left, fresh = (ffscan.scan_keys(url, count=10) for _ in range(3))
        next(left)
        keys = {next(used)}
        if is_child():
            with reported():
                list(used)
            left.close()
            assert len(set(fresh)) == 1000
            sys.exit()
        assert len(keys.union(used)) == 1000
    """
    assert are_about_fork(lines_of(server, program)) == [True]


def test_an_asyncio_client_that_is_inherited(server):
    """Each use raises in the child, and leaving its blocks there spares the parent's sockets."""
    fill(server, 1000)
    program = """
        stack = contextlib.AsyncExitStack()
        async def before():
            client = await stack.enter_async_context(ffscan.aio.connect(url))
            pages = await stack.enter_async_context(ffscan.aio.scan(client, count=10))
            return client, pages, await client.execute("CLIENT", "ID")
        async def child():
            async with stack:
                with reported():
                    await client.execute("PING")
                with reported():
                    await anext(pages)
                with reported():
                    await ffscan.aio.delete_keys(client, match="key:*")
                with reported():
                    async with ffscan.aio.scan_members(client, "big"):
                        pass
            async with ffscan.aio.connect(url) as own:
                await own.execute("PING")
        async def parent():
            async with stack:
                assert await client.execute("CLIENT", "ID") == socket
                assert len({key async for page in pages for key in page.keys}) == 1000
        client, pages, socket = asyncio.run(before())
        asyncio.run(child() if is_child() else parent())
    """
    assert are_about_fork(lines_of(server, program)) == [True] * 4


IN_A_CHILD_OF_TRIO = """
    async def main():
        async with ffscan.connect(url) as client, ffscan.scan(client, count=10) as pages:
            socket = await client.execute("CLIENT", "ID")
            keys = set((await anext(pages)).keys)
            def fork():
                if is_child():
                    signal.set_wakeup_fd(-1)  # It is that of the parent's Trio.
                    trio.run(child, client, pages)
                    os._exit(0)
            await trio.to_thread.run_sync(fork)
            assert await client.execute("CLIENT", "ID") == socket
            assert len(keys.union(*[page.keys async for page in pages])) == 1000
    trio.run(main)
"""


def test_trio_s_jobs_refuse_an_inherited_client(server):
    """A scan, a walk and a job each raise in the child, and the parent keeps its sockets."""
    fill(server, 1000)
    program = """
    async def child(client, pages):
        with reported():
            await ffscan.scan_step(client, ffscan.ScanState.start())
        with reported():
            async with ffscan.scan_members(client, "big") as members:
                await anext(members)
        with reported():
            await ffscan.delete_keys(client, match="key:*")
        with reported():
            await ffscan.key_stats(client)
    """
    assert are_about_fork(lines_of(server, program + IN_A_CHILD_OF_TRIO)) == [True] * 4


def test_trio_s_client_and_open_scan_refuse_a_child(server):
    """Commands and the pages of a scan that has begun raise, and do not wait for the parent."""
    fill(server, 1000)
    program = """
    async def child(client, pages):
        with reported():
            await client.execute("PING")
        with reported():
            await client.pipeline([("GET", "a"), ("GET", "b")])
        with reported():
            await client.eval("return 1")
        with reported():
            await anext(pages)
    """
    assert are_about_fork(lines_of(server, program + IN_A_CHILD_OF_TRIO)) == [True] * 4


def test_a_child_can_neither_use_nor_hang_up_an_inherited_socket(server):
    """This holds for whatever code reaches the connection, such as a block that unwinds."""
    program = """
        from ffscan._io.endpoint import parse_endpoint
        from ffscan._io.sockets import SOCKETS
        endpoint = parse_endpoint(url)
        connection = SOCKETS(endpoint, endpoint.seeds[0])
        def socket():
            return trio.run(connection.converse, lambda link: link.ask(("CLIENT", "ID")))
        before = socket()
        if is_child():
            with reported():
                socket()
            connection.close()
            sys.exit()
        assert socket() == before
    """
    assert are_about_fork(lines_of(server, program)) == [True]
