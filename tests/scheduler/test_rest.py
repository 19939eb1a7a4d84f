import httpx
import pytest

from benchfleet.airflow.rest import AirflowApi, AirflowUnreachable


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
