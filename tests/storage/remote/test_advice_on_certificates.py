"""The advice about a certificate in another format leads to the right samples."""

import re
import shutil
import ssl
import subprocess

import pytest
from remoting import EACH, epoch, opened
from server import Server

from advice.advising import STRICT, refused

pytestmark = STRICT


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_a_certificate_in_der_format(data, authority, tmp_path):
    pem, context = authority
    (path := tmp_path / "ca").write_bytes(der := ssl.PEM_cert_to_DER_cert(pem.read_text()))
    with Server(data, context) as server:
        url = f"{server.url}/0.tar"
        command = re.search("`(openssl .*)`", refused(lambda: opened(url, ca_file=path)))[1]
        path.write_bytes(subprocess.check_output(command.split(), input=der, timeout=60))
        assert sorted(epoch(opened(url, ca_file=path))) == list(range(EACH))
