"""An error about the command line names the mistake, and never quotes a password."""

import pytest

import ffscan
from tests.support.running import cli

ADDRESS = "127.0.0.1:1"


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        (f"scan redis://:zqx zqx'zqx zqx(zqx@{ADDRESS}", "put quotes around a URL"),
        (f"scan redis://{ADDRESS}?password=zqx zqx", "put quotes around a URL"),
        (f"scan redis://:zqx --zqx@{ADDRESS}", "put quotes around a URL"),
        (f"redis://:zqx zqx@{ADDRESS}", "URL, after the command"),
        (f"{ADDRESS},pwd=zqx", "URL, after the command"),
        (f"scan --count redis://:zqx zqx@{ADDRESS}", "an argument is out of place"),
        (f"scan --checkpoint redis://:zqx@{ADDRESS}", "give the path of a file"),
        (f"scan --type redis://:zqx@{ADDRESS}", "a value of its own"),
        (f"run --tag-prefix redis://:zqx@{ADDRESS}", "a value of its own"),
        (f"scan redis://:zqx@{ADDRESS} --cuont 1", "--count"),
        (f"scan redis://:zqx@{ADDRESS} --pattern a*", "Did you mean --match?"),
        (f"run redis://:zqx@{ADDRESS} --shard 2/2", "I from 0 to N - 1"),
    ],
)
def test_a_misplaced_argument_gets_its_cure_and_no_password_is_shown(line, cure):
    result = cli(*line.split())
    assert result.returncode == 2
    assert cure in result.stderr
    assert "zqx" not in result.stderr


@pytest.mark.parametrize("name", ["redis://:zqx@a", "a,Password=zqx", "a;pwd=zqx", ":zqx@a"])
def test_a_url_in_place_of_the_config_file_is_not_quoted(name):
    with pytest.raises(ffscan.ConfigError, match="give the path of a TOML file") as caught:
        ffscan.load_config(name)
    assert "zqx" not in str(caught.value)


def test_a_config_file_may_have_such_a_name(tmp_path):
    (file := tmp_path / "ffscan@auth=on.toml").write_text(f'url = "redis://{ADDRESS}"')
    assert ffscan.load_config(file).url == f"redis://{ADDRESS}"
