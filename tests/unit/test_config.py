import codecs
import re
import tomllib
from pathlib import Path

import pytest

from reconciler import config
from reconciler.base.errors import ReconcilerError

SHIPPED = Path(__file__).parents[2] / "config/reconciler.toml"
CLEAN = (
    'prevent = false\ngrant = "major"\n\n[[cgroups]]\nmatch = "/mesos/*"\ngpus = ["GPU-0a1b", "nvidia1"]\n'
)


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "reconciler.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return config.load(str(path))

    return load


def test_an_empty_file_and_the_shipped_one_give_the_defaults(load):
    assert load("") == config.load(str(SHIPPED)) == config.load("/dev/null") == config.Config()


def test_the_shipped_file_shows_every_key_with_its_default():
    table = tomllib.loads(re.sub(r"^#(?=\S)", "", SHIPPED.read_text(), flags=re.M))
    assert table.keys() == config.Config.model_fields.keys()
    assert table["paths"].keys() == config.Paths.model_fields.keys()
    assert table["cgroups"][0].keys() == config.CgroupRule.model_fields.keys()
    del table["cgroups"], table["paths"]["nvml_library"], table["paths"]["runc"]
    assert table["kubernetes"].keys() == config.Kubernetes.model_fields.keys()
    del table["kubernetes"]["kubeconfig"]
    assert table.pop("http").keys() == config.Http.model_fields.keys()
    assert config.Config.model_validate(table) == config.Config()


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace('"major"', '" Major "').replace("false", '"False"'),
        CLEAN.replace('"GPU-0a1b"', '" gpu-0A1B "').replace("/mesos/*", " /mesos/*/ "),
        CLEAN.replace('["GPU-0a1b", "nvidia1"]', '"GPU-0a1b, nvidia1"'),
    ],
)
def test_a_config_as_people_save_it(load, saved):
    assert load(saved) == load(CLEAN) != config.Config()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nprevnt = true", "line 2: prevnt: unknown key; did you mean prevent?"),
        ("Grant = 'exact'", "line 1: Grant: unknown key; did you mean grant?"),
        ("[paths]\nprevent = true", "line 2: paths.prevent: unknown key; move it above"),
        ("grant = 'all'", "line 1: grant: should be 'exact' or 'major', not 'all'"),
        ("prevent = 'maybe'", "line 1: prevent: should be a valid boolean"),
        ("prevent = True", "line 1, column 11"),
        ("grant = \u201cexact\u201d", "column 9): there is a left double quotation mark"),
        ("\ngrant =\u00a0'exact'", "line 2, column 8): there is a no-break space"),
        ("listen = '19195'", "line 1: listen: must be an IP address and a port"),
        ("sweep_interval = 0", "sweep_interval: should be greater than 0"),
        ("sweep_interval = nan", "sweep_interval: should be"),
        ("sweep_interval = true", "sweep_interval: must be a number"),
        ("exclude = 'x'", "exclude: should be a valid list"),
        ("[paths]\nproc = 'proc'", "line 2: paths.proc: must be an absolute path"),
        ("[paths]\nbundles = ['/run/x']", "paths.bundles: each path must contain {id}"),
        ("[[cgroups]]\nmatch = '/a'\n[[cgroups]]\nmatch = '/'", "line 4: cgroups.match: the root cgroup"),
        ("[http]\ncert_file = '/a'", "line 1: http: TLS needs both cert_file and key_file"),
        ("[http]\nclient_ca_file = '/a'", "line 1: http: TLS needs both cert_file and key_file"),
        ("[http]\ntoken_file = ''", "line 2: http.token_file: must be an absolute path"),
        ("[http]\ntoken = 'a'", "line 2: http.token: unknown key; did you mean token_file?"),
        ("[[cgroups]]\ngpus = [0]", "line 1: cgroups.match: is required"),
        ("[[cgroups]]\nmatch = '/a'\ngpus = ['first']", "line 3: cgroups.gpus: 'first' is not a UUID"),
        ("[cgroups]\nmatch = '/a'", "line 1: cgroups: should be a valid list"),
        (b"prevent = true\ngrant = '\xe9'", "line 2 is not valid text"),
        ("x = " + "[" * 5000, "nested too deeply"),
        ("a." * 100_000 + "b = 1", "more than 64 parts"),
        ("#" * (2 << 20), "larger than the limit of 1 MiB"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_bad_config_names_the_line_and_the_cause(load, content, message):
    with pytest.raises(ReconcilerError) as caught:
        load(content)
    assert message in str(caught.value)
    assert caught.value.hint


def test_a_token_in_place_of_its_file_is_not_repeated(load):
    with pytest.raises(ReconcilerError, match="absolute path") as caught:
        load("[http]\ntoken_file = 'hunter2'")
    assert "hunter2" not in str(caught.value)


def test_root_moves_the_defaults_but_not_what_is_set(load):
    paths = load('[paths]\nroot = "/host/"\ndev = "/dev"').paths
    assert (paths.cgroup, paths.cdi[0], paths.dev, paths.proc) == (
        "/host/sys/fs/cgroup",
        "/host/etc/cdi",
        "/dev",
        "/proc",
    )


def test_a_star_stays_within_one_level():
    rule = config.CgroupRule(match="/mesos/*")
    assert [rule.matches(path) for path in ("/mesos/a", "/mesos", "/mesos/a/b", "/x/mesos/a")] == [
        True,
        False,
        False,
        False,
    ]
