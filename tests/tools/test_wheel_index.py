"""tools/wheel_index.py, with real pip as the index's reader."""

import functools
import hashlib
import http.server
import subprocess
import sys
import threading
import zipfile
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest

from support.checkout import ROOT
from support.wheels import make_wheel, pip_install

METADATA = "bad-1.0.dist-info/METADATA"


@pytest.fixture
def wheels(tmp_path):
    folder = tmp_path / "wheels"
    make_wheel(folder, "Fast.Kernel", "1.0+cu129", fields=["Requires-Python: >=3.8, <4", "Requires-Dist: base"])
    make_wheel(folder, "Fast.Kernel", "2.0", fields=["Requires-Python: <3"])
    make_wheel(folder, "base", "1!0.5")
    return folder


@pytest.fixture
def site(tmp_path):
    return tmp_path / "site"


@pytest.fixture
def server(tmp_path):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{running.server_port}", requests=requests)
        running.shutdown()


def index(*arguments, status=0, **options):
    command = [sys.executable, ROOT / "tools" / "wheel_index.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == status, result.stderr
    assert len(result.stderr.splitlines()) == bool(status)
    return result.stderr


def links(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append(dict(attributes)) if tag == "a" else None
    parser.feed(page.read_text())
    return found


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def content(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_pages(wheels, site):
    index(wheels, site)
    assert links(site / "index.html") == [{"href": "base/"}, {"href": "fast-kernel/"}]
    wheel = wheels / "Fast.Kernel-1.0+cu129-py3-none-any.whl"
    metadata = site / "fast-kernel" / f"{wheel.name}.metadata"
    with zipfile.ZipFile(wheel) as archive:
        assert metadata.read_bytes() == archive.read("Fast.Kernel-1.0+cu129.dist-info/METADATA")
    assert links(site / "fast-kernel" / "index.html")[0] == {
        "href": f"Fast.Kernel-1.0%2Bcu129-py3-none-any.whl#sha256={sha256(wheel)}",
        "data-requires-python": ">=3.8, <4",
        "data-core-metadata": f"sha256={sha256(metadata)}",
        "data-dist-info-metadata": f"sha256={sha256(metadata)}",
    }
    assert '"&gt;=3.8, &lt;4"' in (site / "fast-kernel" / "index.html").read_text()
    assert "data-requires-python" not in links(site / "base" / "index.html")[0]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_pip_installs_with_hashes_and_resolves_from_metadata(wheels, site, server, tmp_path, elsewhere):
    index(wheels, site, *["--base-url", f"{server.url}/wheels"] * elsewhere)
    assert any(site.rglob("*.whl*")) != elsewhere
    source = "--index-url", f"{server.url}/site/"
    pins = {"fast_kernel==1.0+cu129": "Fast.Kernel-1.0*.whl", "base==1!0.5": "base*.whl"}
    lines = [f"{pin} --hash=sha256:{sha256(next(wheels.glob(name)))}\n" for pin, name in pins.items()]
    (tmp_path / "pins.txt").write_text("".join(lines))
    result = pip_install(tmp_path / "target", *source, "--require-hashes", "-r", tmp_path / "pins.txt")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "target" / "fast_kernel" / "__init__.py").read_text() == "VERSION = '1.0+cu129'\n"

    # pip reads no metadata files when hashes are required.
    server.requests.clear()
    result = pip_install(tmp_path / "unused", *source, "--dry-run", "fast-kernel")
    assert "Would install Fast.Kernel-1.0+cu129 base-1!0.5" in result.stdout, result.stderr
    folder = "/wheels" if elsewhere else "/site/fast-kernel"
    assert f"{folder}/Fast.Kernel-1.0%2Bcu129-py3-none-any.whl.metadata" in server.requests
    assert not [path for path in server.requests if "2.0" in path], "requires-python rules it out unread"


def test_pip_notices_a_wheel_that_changed(wheels, site, server, tmp_path):
    index(wheels, site)
    make_wheel(site / "base", "base", "1!0.5", files={"base/more.py": ""})
    result = pip_install(tmp_path / "target", "--index-url", f"{server.url}/site/", "base")
    assert "DO NOT MATCH THE HASHES" in result.stderr


def rewritten(change):
    def make(folder):
        wheel = make_wheel(folder, "bad")
        wheel.write_bytes(change(wheel.read_bytes()))
        return wheel

    return make


def renamed(name):
    return lambda folder: make_wheel(folder, "bad").rename(folder / name)


def made(**options):
    return lambda folder: make_wheel(folder, "bad", **options)


BAD_WHEELS = {
    "not a zip file": rewritten(lambda data: data[:-40]),
    "bad/__init__.py is damaged": rewritten(lambda data: data.replace(b"VERSION", b"VERSIOM")),
    "Invalid wheel filename": renamed("bad.whl"),
    "a character that no wheel's name has": renamed("bad-1.0-py3-none-any (1).whl"),
    "says other 1.0 and its METADATA bad 1.0": renamed("other-1.0-py3-none-any.whl"),
    "says bad 1.0+cu12 and its METADATA bad 1.0": renamed("bad-1.0+cu12-py3-none-any.whl"),
    "no METADATA": made(files={METADATA: None}),
    "no WHEEL": made(files={"bad-1.0.dist-info/WHEEL": None}),
    "2 .dist-info folders": made(files={"other-1.0.dist-info/METADATA": ""}),
    "over 16 MiB": made(files={METADATA: " " * (17 << 20)}),
    "repeats or garbles version": made(fields=["Version: 2"]),
    "Invalid specifier": made(fields=['Requires-Python: "><script>']),
}


@pytest.mark.parametrize("cause", BAD_WHEELS)
def test_a_bad_wheel_is_named_and_leaves_the_index_whole(wheels, site, cause):
    index(wheels, site)
    before = content(site)
    make_wheel(wheels, "another")
    bad = BAD_WHEELS[cause](wheels)
    line = index(wheels, site, status=2)
    assert f"{bad.name}: " in line
    assert cause in line
    assert content(site) == before


def test_a_failed_write_leaves_the_index_whole(wheels, site):
    resource = pytest.importorskip("resource", reason="limits on a file's size are Unix's")
    index(wheels, site)
    before = content(site)
    make_wheel(wheels, "Fast.Kernel", "3.0", files={"large": " " * 100_000})
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (50_000, 50_000))
    assert "File too large" in index(wheels, site, status=2, preexec_fn=limit)
    assert content(site) == before


def test_a_second_run_drops_what_is_gone_and_keeps_others_files(wheels, site, tmp_path):
    index(wheels, site)
    (site / "manual").mkdir()
    others = {"CNAME": b"example.org", "manual/index.html": b"manual", "manual/old-1-py3-none-any.whl": b"old"}
    for name, data in others.items():
        (site / name).write_bytes(data)
    for gone in *wheels.glob("base*"), *wheels.glob("*-2.0-*"):
        gone.unlink()
    index(wheels, site)
    index(wheels, tmp_path / "fresh")
    assert content(site) == {**content(tmp_path / "fresh"), **others, "manual": False}


def test_refusals(wheels, site, tmp_path):
    assert "No such file" in index(tmp_path / "absent", site, status=2)
    assert "holds no .whl file" in index(tmp_path, site, status=2)
    for url in "example.org/files", "javascript:alert(1)", "https://example.org/?key=1":
        assert "expected a folder's http" in index(wheels, site, "--base-url", url, status=2)
    assert not site.exists()
    make_wheel(site / "base", "base")
    assert "keep the wheels elsewhere" in index(site / "base", site, status=2)
    (site / "index.html").write_text("a home page")
    assert "not written by this tool" in index(wheels, site, status=2)
    assert (site / "index.html").read_text() == "a home page"
    (wheels / "two\nlines.whl").touch()
    assert r"two\nlines.whl" in index(wheels, site, status=2)
