"""What the built files hold, seen through the tools that read them."""

import io
import json
import os
import re
import subprocess
import tarfile

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from builder.notices import NOTICES, SBOM
from builder.project import CHECKOUT, HOME, LOCKS, NAME, native
from reconciler.cli import cli
from tests.support import LONG, packages

from .support import need, run


def artifact(kind):
    return packages.artifact(kind, native().name)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The .deb's files."""
    need("dpkg-deb", "dpkg")
    folder = tmp_path_factory.mktemp("deb")
    run("dpkg-deb", "--raw-extract", artifact("deb"), folder)
    return folder


def image_layer():
    with tarfile.open(artifact("image")) as image:
        return image.extractfile("./layer.tar.gz").read()


def test_each_file_is_small_and_has_a_checksum():
    folder = artifact("deb").parent
    checked = run("sha256sum", "--check", "SHA256SUMS", cwd=folder).splitlines()
    assert sorted(checked) == sorted(f"{artifact(kind).name}: OK" for kind in packages.SUFFIXES)
    assert max(file.stat().st_size for file in folder.iterdir()) < 40e6


def test_old_package_managers_can_unpack_them():
    need("rpm", "rpm")
    need("ar", "binutils")
    assert run("ar", "t", artifact("deb")).split() == ["debian-binary", "control.tar.gz", "data.tar.gz"]
    needs = run("rpm", "--query", "--package", "--requires", artifact("rpm"))
    # rpm 4.11 has these three.
    assert set(re.findall(r"rpmlib\((\w+)\)", needs)) == {
        "CompressedFileNames",
        "FileDigests",
        "PayloadFilesHavePrefix",
    }


def test_dpkg_can_verify_the_files(root):
    assert f"{HOME[1:]}/python/bin/python3: OK" in run("md5sum", "--check", "DEBIAN/md5sums", cwd=root)


@pytest.mark.parametrize("kind", ["deb", "tar", "image"])
def test_only_root_can_write_and_everybody_can_read(kind):
    read = {
        "deb": lambda: subprocess.check_output(["dpkg-deb", "--fsys-tarfile", artifact("deb")]),
        "tar": lambda: artifact("tar").read_bytes(),
        "image": image_layer,
    }
    with tarfile.open(fileobj=io.BytesIO(read[kind]())) as archive:
        found = {(member.uid, member.gid, member.mode) for member in archive if not member.issym()}
    assert found == {(0, 0, 0o644), (0, 0, 0o755)}


def test_the_same_holds_for_the_rpm():
    need("rpm", "rpm")
    columns = "--queryformat=[%{FILEUSERNAME}:%{FILEGROUPNAME}:%{FILEMODES:perms}\n]"
    found = set(run("rpm", "--query", "--package", columns, artifact("rpm")).split())
    assert found == {f"root:root:{mode}" for mode in ("-rw-r--r--", "-rwxr-xr-x", "drwxr-xr-x", "lrwxrwxrwx")}


def checked_components(sbom, notices):
    """The names in a bill of materials that is valid, agrees with the locks, and has a notice for each."""
    assert JsonStrictValidator(SchemaVersion.V1_5).validate_str(sbom) is None
    assert "licenses" not in json.loads(sbom)["metadata"]["component"]
    locks = "".join(lock.read_text() for lock in LOCKS.iterdir())
    _, *parts = re.split(r"^={79}\n(\S+) .*\npkg:.*\n.*\n={79}\n", notices, flags=re.MULTILINE)
    texts = dict(zip(parts[::2], parts[1::2], strict=True))
    for component in json.loads(sbom)["components"]:
        assert component["hashes"][0]["content"] in locks
        assert re.search("copyright|public domain|mozilla public", texts[component["name"]], re.IGNORECASE)
    return set(texts)


def test_the_bill_of_materials_and_the_notices_cover_what_is_shipped(root):
    doc = root / f"usr/share/doc/{NAME}"
    assert (doc / SBOM).read_text() == artifact("sbom").read_text()
    names = checked_components((doc / SBOM).read_text(), (doc / NOTICES).read_text())
    wheels = {info.name.split("-")[0].replace("_", "-").lower() for info in root.rglob("*.dist-info")}
    assert names >= wheels - {NAME} | {"python", "openssl", "libsqlite", "libffi", "libzlib", "libgcc"}

    with tarfile.open(fileobj=io.BytesIO(image_layer())) as layer:
        sbom, notices = (layer.extractfile(f".{HOME}/{name}").read().decode() for name in (SBOM, NOTICES))
    more = {f"sysroot_{native().conda}", "ca-certificates", "tzdata"}
    assert checked_components(sbom, notices) == names | more
    assert "GNU LESSER GENERAL PUBLIC LICENSE" in notices


def test_bash_completes_commands_and_options(root):
    script = (
        'PATH=$1/bin:$PATH; . "$2"; COMP_WORDS=("${@:3}"); COMP_CWORD=$(($# - 3))\n'
        '_reconciler_completion reconciler; echo "${COMPREPLY[@]}"'
    )
    places = root / HOME[1:], root / "usr/share/bash-completion/completions/reconciler"
    assert run("bash", "-c", script, "bash", *places, "reconciler", "ex") == "explain\n"
    assert run("bash", "-c", script, "bash", *places, "reconciler", "once", "--dr") == "--dry-run\n"


def test_zsh_and_fish_find_theirs_in_each_distributions_folder(root):
    need("rpm", "rpm")
    zsh = root / "usr/share/zsh/vendor-completions/_reconciler"
    assert zsh.read_text().startswith("#compdef reconciler\n")
    assert "fish_complete" in (root / "usr/share/fish/vendor_completions.d/reconciler.fish").read_text()
    assert "/usr/share/zsh/site-functions/_reconciler\n" in run("rpm", "-qpl", artifact("rpm"))


def test_man_shows_every_command_and_option_without_a_warning(root):
    need("man", "man-db")
    command = ["man", "--warnings", f"--manpath={root}/usr/share/man", "reconciler"]
    done = subprocess.run(
        command, capture_output=True, text=True, env={"PATH": os.defpath, "MANWIDTH": "120"}
    )
    assert (done.returncode, done.stderr) == (0, "")
    for name, each in cli.commands.items():
        options = [flag for parameter in each.params for flag in parameter.opts if flag.startswith("--")]
        assert all(words in done.stdout for words in (f"reconciler {name} [OPTIONS]", *options))


@pytest.mark.skipif(not LONG, reason="builds again: set LONG_TESTS=1")
def test_two_builds_give_the_same_bytes(tmp_path):
    for name in ("one", "two"):
        run("env", "SOURCE_DATE_EPOCH=1700000000", CHECKOUT / "packaging/build", "--output", tmp_path / name)
    assert (tmp_path / "one/SHA256SUMS").read_text() == (tmp_path / "two/SHA256SUMS").read_text()
