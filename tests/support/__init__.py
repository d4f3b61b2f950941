"""What tests share. The fixtures that hand out servers are described in `tests/conftest.py`.

servers    `Server` and `Cluster`, with the faults that a test can inflict on them
keyspace   `load` and `dump` a whole keyspace; `fill` a deployment with plain keys
recorded   cases recorded from FlowFabric's own functions, as test parameters
cli        `ffscan` as a subprocess
waiting    `wait_until`, and `eventually` for Trio

`ffscan._demo.executions` builds FlowFabric data, and `ffscan._demo.binaries` fetches programs.
"""
