from dataclasses import replace
from functools import partial

import docker
import pytest

from benchfleet.airflow.connections import registry_login
from benchfleet.errors import BenchfleetError
from benchfleet.suite.fleet import Host
from benchfleet.trial.launch.docker import docker_client
from benchfleet.trial.resources.image import resolve, with_bases


@pytest.fixture
def without_engine(lab, docker_engine, registry, monkeypatch):
    """Gives the lab an engine, and returns a site that has none."""
    monkeypatch.setenv("AIRFLOW_HOME", str(lab.folder / "airflow"))
    monkeypatch.setenv("AIRFLOW_CONN_REGISTRY", registry.connection)
    monkeypatch.setenv("DOCKER_CONFIG", str(lab.folder))
    lab.site = replace(
        lab.site,
        entry=Host(docker_url=docker_engine.url),
        docker=partial(docker_client, login_of=registry_login),
    )
    absent = Host(docker_url=f"unix://{lab.folder}/absent")
    return replace(
        lab.site,
        entry=absent,
        registry_login=lambda name: ((login := registry_login(name)).username, login.password),
    )


pytestmark = pytest.mark.usefixtures("without_engine")


@pytest.mark.parametrize("plan_has_engine", [True, False])
def test_a_tag_is_fixed_for_a_campaign_and_moves_for_the_next(lab, registry, without_engine, plan_has_engine):
    def plan():
        resources = {"model": {"image": f"{registry.address}/model", "registry_connection": "registry"}}
        return lab.plan(
            resources, site=None if plan_has_engine else without_engine, container={"image": "{model}"}
        )

    first, tonight = registry.push("model:latest", {"version": "1"}), plan()
    second = registry.push("model:latest", {"version": "2"})
    pulled, repeated = lab.provide(tonight), lab.provide(tonight)
    assert (pulled.image_digest, repeated.image_digest) == (first, first)
    assert pulled.image_id == pulled.values["model"]
    assert repeated.actions[0].detail.startswith("reused")
    assert lab.provide(plan()).image_digest == second


def test_a_pulled_image_does_not_stand_in_for_a_registry_that_refuses(lab, registry, docker_engine):
    name, login = (
        f"{registry.address}/private:1",
        {"username": registry.username, "password": registry.password},
    )
    registry.push("private:1")
    docker_engine.client.pull(name, auth_config=login)
    with pytest.raises(BenchfleetError, match="registry_connection"):
        lab.provide(lab.plan({}, hosts=["a"], container={"image": name}))


def test_an_image_from_no_registry_is_known_by_its_id(lab, docker_engine):
    provided = lab.provide(lab.plan({}, container={"image": docker_engine.image}))
    assert provided.image_id == docker_engine.client.inspect_image(docker_engine.image)["Id"]
    assert (provided.image_digest, provided.values) == (None, {})


@pytest.mark.parametrize("origin", ["built", "built-over-a-tag", "pulled", "known-as-pulled"])
def test_an_image_in_the_containerd_store(lab, registry, docker_engine, monkeypatch, origin):
    name = f"{registry.address}/{origin}"
    pushed = f"{origin}:latest"
    old, new = (None, None) if origin == "built" else (registry.push(pushed, {"v": v}) for v in "12")
    image_id = old if origin == "pulled" else f"sha256:{'a' * 64}"
    # That store gives every image a RepoDigest, which is its id.
    answer = {"Id": image_id, "RepoDigests": [f"{name}@{image_id}"]}
    answer |= {"Identity": {"Pull": [{"Repository": name}]}} if origin == "known-as-pulled" else {}
    monkeypatch.setattr(docker.APIClient, "inspect_image", lambda *_: answer)
    assert resolve(name, "registry", lab.site) == (f"{name}@{new}" if "pulled" in origin else image_id)


def test_a_build_follows_its_folder_and_its_base(lab, registry):
    def build(**options):
        resource = {"build": "image", "build_args": {"TAG": "1"}, "registry_connection": "registry"}
        return lab.plan({"model": resource | options}, container={"image": "{model}"})

    lab.write("image/Dockerfile", f"ARG TAG=0\nFROM {registry.address}/base:$TAG\nCOPY train.py /\n")
    lab.write("image/.dockerignore", "*.log")
    lab.write("image/train.py", "one")
    base, tonight = registry.push("base:1", {"version": "1"}), build()
    first = lab.provide(tonight)
    assert base in first.actions[0].detail

    lab.write("image/run.log", "ignored")
    registry.push("base:1", {"version": "2"})
    assert lab.provide(tonight).actions[0].detail.startswith(f"reused: {first.image_id}")
    ids = [first.image_id, lab.provide(build()).image_id]
    lab.write("image/train.py", "two")
    ids += [lab.provide(build()).image_id, lab.provide(build(fresh=True)).image_id]
    assert len(set(ids)) == 4


def test_a_failed_build_shows_its_last_output(lab, docker_engine):
    base = {"image": docker_engine.image}
    lab.write("image/Dockerfile", "ARG BASE\nFROM ${BASE}\nRUN echo $((6 * 7)) errors && false\n")
    campaign = lab.plan({"base": base, "model": {"build": "image", "build_args": {"BASE": "{base}"}}})
    with pytest.raises(BenchfleetError, match=r"(?s)resource model: the build failed.*42 errors"):
        lab.provide(campaign)


def test_only_outside_images_count_as_bases():
    dockerfile = (
        'ARG V="3"\n# FROM no\nfrom --platform=linux/amd64 \\\n python:${V} AS first\nFROM go AS go\n'
        "FROM ${OTHER:-first}\nFROM scratch\nCOPY --from=go /a /a\n"
        "COPY --from=0 /a /a\nCOPY --from=uv /a /a\n"
    )
    found = []
    with_bases(dockerfile, {}, lambda name: found.append(name) or name)
    assert found == ["python:3", "go", "uv"]


def test_a_bisection_keeps_only_its_latest_images(lab, docker_engine):
    campaign, ids = lab.plan({"model": {"build": "image"}}), []
    for number in range(5):
        lab.write("image/Dockerfile", f"FROM scratch\nLABEL commit={lab.folder.name}-{number}\n")
        ids.append(lab.provide(campaign).values["model"])
    assert [each in docker_engine.client.images(quiet=True) for each in ids] == [False] + [True] * 4
