import socket
from dataclasses import replace

import pytest
from sqlalchemy import make_url

from kexp.errors import KexpError
from kexp.tracking import start_run
from kexp.tracking.credentials import encoded, redacted, without_fragments

FORMS = [
    "http://me:s3cret@HOST",
    "http://me@corp.example:s3cret@HOST",
    "http://s3cret@HOST/mlflow",
    "http://s3cret:@HOST",
    "http://me:s3cret/hunter2@HOST",
    "http://me:s3cret?hunter2#s3cret@HOST",
    'http://me:s3cret "hunter2" é@HOST',
    "http://HOST/?token=s3cret",
    "postgresql+psycopg2://me:s3cret@hunter2@HOST/db",
    "postgresql+psycopg2://me:s3cret%2Fhunter2@HOST/db",
    "postgresql+psycopg2://HOST/db?sslmode=disable&password=s3cret&hunter2",
    "postgresql+nodriver://HOST/db?password=s3cret@hunter2",
    "mssql+nodriver:///?odbc_connect=UID%3Dme%3BPWD%3Ds3cret",
    "mssql+nodriver://HOST/db;PWD=s3cret",
    "sqlite://me:s3cret@/mlflow.db",
    "ftp://me:s3cret@HOST",
    "me:s3cret@HOST",
]


@pytest.mark.parametrize("form", FORMS)
def test_no_secret_is_stored_or_printed(store, caplog, capfd, form):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        store = replace(store, uri=form.replace("HOST", f"127.0.0.1:{closed.getsockname()[1]}"))
        config = {"tracking": {"uri": store.uri}}
        with pytest.raises(KexpError) as raised, start_run(store, "check", "name", config, {"uri": store.uri}):
            raise KexpError(f"own: {store.uri}")
    files = [path.read_text() for path in store.runs.rglob("*") if path.is_file()]
    said = [] if str(raised.value).startswith("own") else [str(raised.value)]
    assert files or said
    for text in (*files, *said, caplog.text, *capfd.readouterr(), repr(store)):
        assert "s3cret" not in text and "hunter2" not in text


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("https://me:a/b@host:5000/mlflow", "https://***@host:5000/mlflow"),
        ("postgresql:///db?host=/run/a&password=b", "postgresql:///db?host=/run/a&***"),
        ("postgresql://host/db?sslmode=require", "postgresql://host/db?sslmode=require"),
        ("sqlite:////home/me@corp/a?b/mlflow.db", "sqlite:////home/me@corp/a?b/mlflow.db"),
        ("sqlite:///mlflow.db?password=a@b", "sqlite:///mlflow.db?***"),
        ("databricks://profile", "databricks://profile"),
    ],
)
def test_what_identifies_the_store_is_kept(uri, shown):
    assert redacted(uri) == redacted(shown) == shown


def test_a_password_that_is_not_encoded_still_reaches_its_own_host():
    url = make_url(encoded("postgresql://me@corp:a/b@c d%21@host/db"))
    assert (url.username, url.password, url.host) == ("me@corp", "a/b@c d!", "host")
    assert encoded("http://hub:8000/user/me@corp/proxy") == "http://hub:8000/user/me@corp/proxy"


def test_a_part_of_a_secret_is_taken_out_of_a_message():
    message = "host='s3cret': no route for /hunter2@host/api"
    assert without_fragments(message, "http://S3CRET/hunter2@host") == "host='***': no route for /***@host/api"
