import pytest

from moe_train.tracking.passwords import masked_uri, without_password


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("https://me:hunter2@host/a", "https://me:***@host/a"),
        ("https://:hunter2@host", "https://:***@host"),
        ("https://hunter2@host", "https://***@host"),
        ("https://me@corp.example:hunter2@host", "https://me@corp.example:***@host"),
        ("postgresql://me:hunter2/a#b c@host/db", "postgresql://me:***@host/db"),
        ("postgresql://me:a@hunter2@host/db", "postgresql://me:***@host/db"),
        ("postgresql://me:hunter%32@host/db", "postgresql://me:***@host/db"),
        (
            "postgresql://me@host/db?password=hunter2&a=1",
            "postgresql://me@host/db?password=***&a=1",
        ),
        (
            "mssql:///?odbc_connect=UID%3Dme%3BPWD%3Dhunter2",
            "mssql:///?odbc_connect=UID%3Dme%3BPWD%3D***",
        ),
    ],
)
def test_a_password_is_masked_in_its_uri_and_wherever_else_it_is_quoted(uri, shown, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert masked_uri(uri) == shown
    assert "hunter" not in without_password(f"cannot parse {uri!r}")
    assert without_password("invalid port 'hunter2'") == "invalid port '***'"


@pytest.mark.parametrize("uri", ["sqlite:////runs/key=a:b@c/mlflow.db", "http://host:5000/a"])
def test_a_uri_without_one_is_left_alone(uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert masked_uri(uri) == without_password(uri) == uri
