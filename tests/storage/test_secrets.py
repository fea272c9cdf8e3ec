"""No secret reaches a message. Every request here goes to a server of this file's, which quotes what it was sent."""

import importlib.metadata
import json
import logging
import pickle
import subprocess
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.sax.saxutils import escape

import pytest
from click.testing import CliRunner

import reshard
from reshard.cli.app import app
from reshard.errors import InputError, ReshardError
from reshard.storage import open_store
from reshard.storage.redaction import redact, remember
from tests.support import plain_model

HEAD, TAIL = "Zq7Xk2Wv9Jp4", "Ym3Rb8Nc5Td6"
SECRETS = {
    "plain": f"{HEAD}/+{TAIL}==",
    "line end": f"{HEAD}{TAIL}\r",
    "line break": f"{HEAD}\r\n{TAIL}",
    "space": f" {HEAD} {TAIL} ",
    "not ASCII": f"{HEAD}é€{TAIL}",
    "quotes": f"{HEAD}'\"\\{TAIL}",
}
BRIEFLY = {"attempts": 3, "backoff": 0.001, "stall_timeout": 5}


class Quoting(BaseHTTPRequestHandler):
    def refuse(self):
        self.server.heard.append(self.headers)
        said = f"Bad {self.path} {self.headers['Authorization']} {self.headers['X-Amz-Security-Token']}"
        body = f"<Error><Code>Refused</Code><Message>{escape(said)}</Message></Error>".encode()
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = refuse

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("FETCH_RAW_TOKEN_EXPIRY", "false")  # or gcsfs would show a token to Google
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Quoting) as running:
        running.heard, running.status = [], 403
        running.host = f"127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def assert_hidden(text):
    runs = [part[start : start + 6] for part in (HEAD, TAIL) for start in range(len(part) - 5)]
    assert not [run for run in [*runs, "€", "\\u20ac"] if run in text], text


def ways(secret, host):
    """Each way to give a secret: the URL, the options, and the environment."""
    at = f"http://{host}"
    s3, gcs = {"endpoint_url": at}, {"endpoint_url": at, "project": "test"}
    keys = s3 | {"key": "someone", "secret": "anything"}
    azure = f"DefaultEndpointsProtocol=http;AccountName=test;BlobEndpoint={at}/test"
    return {
        "s3 token": ("s3://b/m", keys | {"token": secret}, {}),
        "s3 key": ("s3://b/m", keys | {"key": secret}, {}),
        "s3 client's token": ("s3://b/m", keys | {"client_kwargs.aws_session_token": secret}, {}),
        "s3 AWS_SESSION_TOKEN": ("s3://b/m", s3, {"AWS_SESSION_TOKEN": secret}),
        "s3 AWS_SECURITY_TOKEN": ("s3://b/m", s3, {"AWS_SECURITY_TOKEN": secret}),
        "s3 AWS_ACCESS_KEY_ID": ("s3://b/m", s3, {"AWS_ACCESS_KEY_ID": secret}),
        "s3 AWS_SECRET_ACCESS_KEY": ("s3://b/m", s3, {"AWS_SECRET_ACCESS_KEY": secret}),
        "s3 endpoint's query": ("s3://b/m", keys | {"endpoint_url": f"{at}/?sig={secret}"}, {}),
        "gcs token": ("gs://b/m", gcs | {"token": secret}, {}),
        "gcs key": ("gs://b/m", gcs | {"token": {"type": "service_account", "private_key": secret}}, {}),
        "azure key": ("az://c/m", {"connection_string": f"{azure};AccountKey={secret}"}, {}),
        "azure signature": ("az://c/m", {"connection_string": f"{azure};SharedAccessSignature=sig={secret}"}, {}),
        "azure variable": (
            "az://c/m",
            {},
            {"AZURE_STORAGE_CONNECTION_STRING": f"{azure};SharedAccessSignature=sv=1&sig={secret}"},
        ),
        "hub token": ("hf://org/m", {"endpoint": at, "token": secret}, {}),
        "hub HF_TOKEN": ("hf://org/m", {"endpoint": at}, {"HF_TOKEN": secret}),
        "hub endpoint's query": ("hf://org/m", {"endpoint": f"{at}/?token={secret}"}, {}),
        "no name": ("s3://b/m", keys | {f"{secret}{secret}": "="}, {}),
    }


def shown_on_failing(action, caplog):
    with pytest.raises(ReshardError) as raised:
        action()
    return "".join(traceback.format_exception(raised.value)) + caplog.text


@pytest.mark.parametrize("way", ways("", ""))
def test_no_error_traceback_or_log_has_a_secret(way, server, monkeypatch, caplog):
    for secret in SECRETS.values():
        url, options, environment = ways(secret, server.host)[way]
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        assert_hidden(shown_on_failing(lambda: reshard.inspect(url, src_options=BRIEFLY | options), caplog))  # noqa: B023


@pytest.mark.parametrize(("url", "option"), [("s3://b/m", "endpoint_url"), ("hf://org/m", "endpoint")])
def test_nor_has_one_an_endpoints_password(url, option, server, caplog):
    for secret in (HEAD + TAIL, SECRETS["space"], SECRETS["not ASCII"], SECRETS["line end"], f"{HEAD}℀{TAIL}"):
        options = BRIEFLY | {option: f"http://me:{secret}@{server.host}"}
        assert_hidden(shown_on_failing(lambda: reshard.inspect(url, src_options=options), caplog))  # noqa: B023


@pytest.mark.parametrize("secret", ["plain", "line break"])
def test_nor_a_token_that_botocore_finds_by_itself_even_in_the_retries(secret, server, tmp_path, monkeypatch, caplog):
    token = SECRETS[secret].replace("\r\n", "\n  ")
    profile = f"[profile p]\naws_access_key_id=a\naws_secret_access_key=b\naws_session_token={token}\n"
    (tmp_path / "config").write_text(profile)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    server.status = 500
    options = BRIEFLY | {"attempts": 4, "endpoint_url": f"http://{server.host}", "profile": "p"}
    shown = shown_on_failing(lambda: reshard.inspect("s3://b/m", src_options=options), caplog)
    assert "Retrying after" in shown
    assert_hidden(shown)


@pytest.mark.parametrize("way", ["s3 token", "gcs token"])
def test_a_worker_hides_them_too(way, server):
    url, options, _ = ways(SECRETS["plain"], server.host)[way]
    store = pickle.dumps(open_store(url, BRIEFLY | options))
    code = "import pickle, sys; pickle.load(sys.stdin.buffer).get('file')"
    ended = subprocess.run([sys.executable, "-c", code], input=store, capture_output=True)
    assert b"Error: Cannot read" in ended.stderr
    assert_hidden(ended.stderr.decode())


@pytest.mark.parametrize("way", ["s3 AWS_SESSION_TOKEN", "s3 token", "hub token", "gcs token"])
def test_a_line_end_is_dropped(way, server, monkeypatch):
    if way == "gcs token" and importlib.metadata.version("gcsfs").startswith("2025.3."):
        pytest.skip("gcsfs 2025.3 tries to refresh a bare token, and so never sends it")
    url, options, environment = ways(SECRETS["line end"], server.host)[way]
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ReshardError):
        reshard.inspect(url, src_options=BRIEFLY | options)
    assert any(value.endswith(HEAD + TAIL) for value in server.heard[0].values())


@pytest.mark.parametrize("secret", ["line break", "not ASCII"])
@pytest.mark.parametrize(
    ("way", "named"), [("s3 AWS_SESSION_TOKEN", "AWS_SESSION_TOKEN"), ("s3 key", "option key"), ("hub token", "token")]
)
def test_one_that_cannot_be_sent_is_refused_by_name(way, named, secret, server, monkeypatch):
    url, options, environment = ways(SECRETS[secret], server.host)[way]
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=f"{named} holds a"):
        reshard.inspect(url, src_options=options)
    assert not server.heard


@pytest.mark.parametrize(
    "command",
    [
        "inspect URL",
        "convert URL OUT --to hf",
        "convert MODEL URL --to hf",
        "convert MODEL URL --to hf --iteration all",
        "convert MODEL URL/{iteration} --to hf",
        "convert MODEL OUT --to hf --report URL/page.html",
        "convert MODEL OUT --to hf --like URL",
        "convert MODEL OUT --to hf --like URL/config.json",
        "convert MODEL OUT --to hf --adapter URL",
        "convert MODEL OUT --to hf --fill-from URL",
        "plan URL/config.json --to hf",
        "plan MODEL --to hf --iteration all --report URL.html",
        "average MODEL URL OUT --to hf",
        "average MODEL MODEL URL --to hf",
        "verify MODEL URL",
        "diff MODEL URL",
        "args URL",
        "clean URL",
    ],
)
def test_no_command_repeats_a_url_that_holds_one(command, server, tmp_path):
    model = plain_model.save(tmp_path / "model", ffn=128, layers=1)
    for url in (
        f"http://me:{HEAD} é{TAIL}@{server.host}/m",
        f"hf://org/m/?token={HEAD}\n{TAIL}",
        f"hf://org/m/?{HEAD}",
    ):
        places = {"URL": url, "MODEL": str(model), "OUT": str(tmp_path / "out")}
        words = [places.get(word, word.replace("URL", url)) for word in command.split()]
        ended = CliRunner().invoke(app, [*words, "--json"], env={"HF_ENDPOINT": f"http://{server.host}"})
        assert "holds a password" in json.loads(ended.stdout)["error"]
        assert_hidden(ended.output)
    assert not server.heard


@pytest.mark.slow
def test_nothing_that_a_conversion_leaves_has_one(bucket, tmp_path):
    source = bucket.upload(plain_model.save(tmp_path / "model", ffn=128, layers=1), "in")
    secret = bucket.options["secret"]
    options = bucket.options | {"secret": f"{secret}\r\n"}
    result = reshard.convert(source, tmp_path / "out", "megatron", src_options=options, report=tmp_path / "page.html")
    left = [(tmp_path / "page.html").read_text(), (tmp_path / "out/reshard.json").read_text(), str(result.to_dict())]
    assert not [text for text in left if secret in text]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("hunter22 swordfish http://me:pass@host/path?sig=abc failed", "*** *** http://***@host/path?*** failed"),
        ("at https://token@host/x or ftp://me:a/b@host", "at https://***@host/x or ftp://***@host"),
        ("nonnumeric port: 'letmein@host'", "nonnumeric port: '***@host'"),
        ("Invalid header value b'unknown\\r'", "Invalid header value ***"),
        (f"cut short: {HEAD}...", "cut short: ***..."),
        (
            "http://host:80/model@main in account of robot@project",
            "http://host:80/model@main in account of robot@project",
        ),
    ],
)
def test_secrets_are_cut_from_other_peoples_messages(text, left, tmp_path):
    (tmp_path / "key.json").write_text(json.dumps({"client_email": "robot@project", "private_key": HEAD + TAIL}))
    remember({"client_kwargs": {"aws_secret_access_key": "hunter22"}, "token": str(tmp_path / "key.json")})
    remember({"connection_string": "AccountName=account;AccountKey=swordfish;", "endpoint": "http://me:letmein@host"})
    assert redact(text) == left


def test_a_clients_logged_traceback_is_kept_without_them(caplog):
    remember({"token": HEAD + TAIL})
    try:
        raise ValueError(f"refused {HEAD}{TAIL}")
    except ValueError as error:
        logging.getLogger("gcsfs").exception("gave up on %s", error)
    assert "ValueError: refused ***" in caplog.text
    assert_hidden(caplog.text)
