"""Planning the shipped suites, as a host would see their cases."""

from datetime import UTC, datetime
from functools import cache

from benchfleet.settings import SHIPPED
from benchfleet.suite.campaign import Campaign, CampaignRequest
from benchfleet.suite.files import read_suite
from benchfleet.suite.fleet import Fleet
from benchfleet.suite.placeholders import fill, fill_command

STUDIES = ["cat", "green-ai", "mlperf-ssd", "lambda", "platforms"]


@cache
def suite(name):
    return read_suite(SHIPPED / f"include/suites/{name}.yaml")


def cases(name, **variables):
    request = CampaignRequest(variables=variables)
    return Campaign.plan(suite(name), SHIPPED, Fleet(), request, "", datetime.now(UTC), "test").cases


def original(name, **variables):
    [case] = cases(name, program="original", **variables)
    return case


def filled(case, field, **on_host):
    values = case.preview_values | on_host
    return fill(field, values) if isinstance(field, str) else " ".join(fill_command(field, values))


def docker_options(case):
    """The container block as options of `docker run`."""
    container = case.job.container
    assert container.engine == "docker"
    options = {f"-v {filled(case, mount)}" for mount in container.mounts}
    options |= {f"--ulimit {name}={limit}" for name, limit in container.ulimits.items()}
    for name, value in container.model_dump(exclude={"engine", "image", "mounts", "ulimits"}).items():
        if value:
            options.add(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return options
