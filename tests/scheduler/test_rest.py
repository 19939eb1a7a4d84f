from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from benchfleet.airflow.client import AirflowApi, AirflowUnreachable, CampaignRun
from benchfleet.errors import BadInput


def trigger(statuses):
    """Each answer is taken off `statuses`."""
    api = AirflowApi("http://127.0.0.1", token="t")
    transport = httpx.MockTransport(lambda _: httpx.Response(statuses.pop(0), json={"dag_run_id": "one"}))
    api._client = httpx.Client(base_url=api.url, transport=transport)
    return api.request("POST", "dags/a/dagRuns")


def test_a_request_that_airflow_failed_is_sent_again_until_it_is_taken():
    statuses = [500, 200, 200]
    assert (trigger(statuses), statuses) == ({"dag_run_id": "one"}, [200])


@pytest.mark.parametrize("errors", [[500, 500, 500], [504]], ids=["lasting", "from a gateway"])
def test_other_server_errors_are_raised(errors):
    statuses = [*errors, 200]
    with pytest.raises(AirflowUnreachable, match=f"answered {errors[0]}"):
        trigger(statuses)
    assert statuses == [200]


@pytest.mark.parametrize("status", [500, 504])
def test_a_trigger_whose_answer_is_lost_starts_one_campaign(embedded, monkeypatch, status):
    """The suite is broken, so that its run is short."""
    send, posted = embedded.api._client.request, []

    def lose_the_first_answer(method, path, **arguments):
        response = send(method, path, **arguments)
        if method == "POST" and path.endswith("/dagRuns"):
            posted.append(response.status_code)
            if response.is_success and posted.count(200) == 1:
                return httpx.Response(status)
        return response

    monkeypatch.setattr(embedded.api._client, "request", lose_the_first_answer)
    run = CampaignRun.trigger(embedded.api, "broken", {"note": f"lost {status}"})
    runs = embedded.api.get_all(f"dags/{run.dag_id}/dagRuns", "dag_runs")
    assert [r["dag_run_id"] for r in runs if r["conf"] == {"note": f"lost {status}"}] == [run.run_id]
    assert embedded.end_of(run) == "failed"
    assert "repetitons" in run.xcom("analyse", "error")


def test_requests_that_write_at_once_do_not_lock_each_other_out(embedded):
    """Each writes the audit log on the server's event loop, and later needs that loop to commit."""
    assert embedded.api.get("version")
    headers = {"Authorization": f"Bearer {embedded.api.token}"}

    def write(number):
        variable = {"key": f"at-once-{number}", "value": "x"}
        url = f"{embedded.url}/api/v2/variables"
        return httpx.post(url, json=variable, headers=headers, timeout=100, trust_env=False).status_code

    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(write, range(24))) == [201] * 24


def test_a_second_user_has_only_the_rights_of_their_role(embedded):
    viewer = AirflowApi(embedded.url, "viewer", embedded.airflow.passwords["viewer"])
    assert viewer.get("dags/benchfleet.quick")
    with pytest.raises(BadInput, match="Forbidden"):
        CampaignRun.trigger(viewer, "quick", {})
