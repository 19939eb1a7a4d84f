"""A suite's `notify`, through the real Apprise to servers on loopback."""

import json
from types import SimpleNamespace

import pytest

from benchfleet.airflow.notify import AlertNotSent, SuiteNotifier, notify
from benchfleet.errors import BadInput
from benchfleet.suite.files import read_suite

MESSAGE = "New changes:\n- {{ 7*7 }} <b>é</b>"


def suite_with(folder, notify):
    keys = {"name": "told", "notify": notify, "jobs": [{"name": "a", "command": ["ls"]}]}
    (path := folder / "told.yaml").write_text(json.dumps(keys))
    return read_suite(path)


def send(suite, message=MESSAGE):
    context = {"dag": SimpleNamespace(dag_id="benchfleet.told", get_template_env=lambda **_: None)}
    notify([SuiteNotifier(target, n) for n, target in enumerate(suite.notify)], context, message)


def test_a_url_a_variable_and_a_connection_each_get_the_text_as_it_is(tmp_path, webhook, monkeypatch):
    monkeypatch.setenv("HOOK", f"{webhook.url}/env")
    monkeypatch.setattr(
        "airflow.sdk.BaseHook.get_connection", {"chat": SimpleNamespace(password=f"{webhook.url}/conn")}.get
    )
    send(suite_with(tmp_path, [f"{webhook.url}/url", {"env": "HOOK"}, {"connection": "chat"}]))
    assert [(path, body["message"]) for path, body in webhook.posts] == [
        (path, MESSAGE) for path in ("/url", "/env", "/conn")
    ]


def test_a_target_that_fails_is_named_without_its_url_and_the_rest_are_told(tmp_path, webhook):
    targets = [f"{webhook.url}/refuse-hunter2", {"env": "UNSET_HOOK"}, f"{webhook.url}/ok"]
    with pytest.raises(AlertNotSent) as raised:
        send(suite_with(tmp_path, targets))
    assert "notify[0] (JSON) refused it" in str(raised.value) and "UNSET_HOOK" in str(raised.value)
    assert "hunter2" not in str(raised.value) and webhook.posts[-1][0] == "/ok"


def test_a_url_is_not_stored_with_a_campaign_and_a_name_is_no_url(tmp_path):
    assert "hunter2" not in suite_with(tmp_path, "slack://hunter2").model_dump_json()
    with pytest.raises(BadInput, match="is not a URL"):
        suite_with(tmp_path, "#alerts")


def test_a_webhook_gets_its_query(tmp_path, webhook):
    send(suite_with(tmp_path, f"{webhook.url}/hook?token=a%2Bb%26c&format=x&method=run&empty="))
    [(path, body)] = webhook.posts
    assert (path, body["message"]) == ("/hook?token=a%2Bb%26c&format=x&method=run&empty=", MESSAGE)


@pytest.mark.parametrize(
    ("url", "service", "field", "most_characters"),
    [
        (f"discord://{'1' * 24}/{'t' * 64}", "discord.NotifyDiscord", "content", 2000),
        ("tgram://123456789:abcdefg_hijklmnop/100", "telegram.NotifyTelegram", "text", 4096),
    ],
)
def test_a_long_alert_arrives_whole_in_parts_that_the_service_takes(
    tmp_path, webhook, monkeypatch, url, service, field, most_characters
):
    monkeypatch.setattr(f"apprise.plugins.{service}.notify_url", f"{webhook.url}/")
    monkeypatch.setattr(f"apprise.plugins.{service}.request_rate_per_sec", 0)
    lines = [f"- change{number}. {'slower ' * 40}" for number in range(20)]
    send(suite_with(tmp_path, url), "\n".join(lines))
    parts = [body[field] for _, body in webhook.posts]
    assert max(map(len, parts)) <= most_characters
    assert all(f"change{number}." in "".join(parts) for number in range(20))
