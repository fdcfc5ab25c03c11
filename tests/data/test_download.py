import hashlib
from http.server import BaseHTTPRequestHandler

import pytest

from sparsetrain.data import download
from sparsetrain.errors import UsageError
from tests.support.processes import served

CONTENT = b"some examples"


def fetch_after(failures, folder):
    class Flaky(BaseHTTPRequestHandler):
        def do_GET(self):
            failure = failures.pop(0) if failures else None
            self.send_response(failure if isinstance(failure, int) else 200)
            self.end_headers()
            self.wfile.write(CONTENT[:4] if failure == "cut short" else CONTENT)

    with served(Flaky) as url:
        download.fetch([url], "file", hashlib.md5(CONTENT).hexdigest(), folder)


def test_a_mirror_is_tried_again(tmp_path):
    fetch_after([503, "cut short"], tmp_path)
    assert (tmp_path / "file").read_bytes() == CONTENT


@pytest.mark.parametrize("failures", [[404], [503, 503, 503]])
def test_but_not_for_ever(failures, tmp_path):
    with pytest.raises(UsageError, match=str(failures[0])):
        fetch_after(list(failures), tmp_path)
    assert not (tmp_path / "file").exists()


def test_a_password_reaches_the_mirror_alone(tmp_path, caplog):
    seen = []

    class Redirecting(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(200 if self.path == "/moved" else 302)
            self.send_header("Location", "/moved")
            self.end_headers()
            self.wfile.write(CONTENT)

    with served(Redirecting) as url, caplog.at_level("INFO"):
        mirror = url.replace("://", "://Aladdin:open%20sesame@") + "/data?token=abcdef123456"
        download.fetch([mirror], "file", hashlib.md5(CONTENT).hexdigest(), tmp_path)
        with pytest.raises(UsageError, match="checksum") as failure:
            download.fetch([mirror], "other", "wrong", tmp_path)
    header = "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ=="
    assert seen[:2] == [("/data/file?token=abcdef123456", header), ("/moved", None)]
    shown = caplog.text + str(failure.value)
    assert "Downloading" in shown
    assert "sesame" not in shown
    assert "abcdef" not in shown
