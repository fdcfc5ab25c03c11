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
