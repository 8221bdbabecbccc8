"""What can be known of infra/ without Docker or Kubernetes."""

import copy
import re
import shlex
import shutil
from pathlib import PurePosixPath

import pytest
from docker.utils.build import exclude_paths
from kubernetes_validate import ValidationError, validate
from ray._private.ray_constants import DEFAULT_OBJECT_STORE_MEMORY_PROPORTION
from ray.autoscaler._private.kuberay import autoscaling_config

from orchestrator.job_file import load_job
from tests.infra.manifests import RESOURCES, container_of, find, parse
from tests.support import ROOT, lines_of, write_lines

KUBERNETES = "1.34"
RAY_JOB = find("RayJob", "pretrain")["spec"]
CLUSTERS = {
    "samestep": find("RayCluster", "samestep")["spec"],
    "pretrain": RAY_JOB["rayClusterSpec"],
}
RAY_PODS = {
    f"{name}/{group.get('groupName', 'head')}": group["template"]
    for name, cluster in CLUSTERS.items()
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])
}
PODS = RAY_PODS | {
    "submitter": RAY_JOB["submitterPodTemplate"],
    "mlflow": find("Deployment", "mlflow")["spec"]["template"],
    "postgres": find("StatefulSet", "mlflow-postgres")["spec"]["template"],
}

# PyPI has no copy of KubeRay's schemas. These fields were read from its Go types, in
# ray-operator/apis/ray/v1. Look a field up there before you add it.
CLUSTER_FIELDS = {
    "rayVersion": str,
    "authOptions": {"mode": str},
    "enableInTreeAutoscaling": bool,
    "autoscalerOptions": {"version": str, "idleTimeoutSeconds": int, "securityContext": dict},
    "headGroupSpec": {"serviceType": str, "rayStartParams": {"num-cpus": str}, "template": dict},
    "workerGroupSpecs": [
        {"groupName": str, "rayStartParams": {}, "template": dict}
        | {"replicas": int, "minReplicas": int, "maxReplicas": int}
    ],
}
KUBERAY_FIELDS = {
    "RayCluster": CLUSTER_FIELDS,
    "RayJob": {
        "entrypoint": str,
        "runtimeEnvYAML": str,
        "backoffLimit": int,
        "submitterConfig": {"backoffLimit": int},
        "shutdownAfterJobFinishes": bool,
        "rayClusterSpec": CLUSTER_FIELDS,
        "submitterPodTemplate": dict,
    },
}


def shape(value, fields):
    """`value` with types in place of its leaves, as deep as `fields` goes."""
    if isinstance(fields, dict):
        return {key: shape(one, fields.get(key)) for key, one in value.items()}
    if isinstance(fields, list):
        shapes = [shape(one, fields[0]) for one in value]
        return fields if all(one == fields[0] for one in shapes) else shapes
    return type(value)


def values_of(key, tree):
    if isinstance(tree, dict):
        return ([tree[key]] if key in tree else []) + values_of(key, list(tree.values()))
    return (
        [found for one in tree for found in values_of(key, one)] if isinstance(tree, list) else []
    )


def as_resource(template):
    return {"apiVersion": "v1", "kind": "PodTemplate", "template": template}


def of_kind(kind):
    return [resource for resource in RESOURCES if resource["kind"] == kind]


def gibibytes(quantity):
    return int(quantity.removesuffix("Gi"))


@pytest.mark.parametrize(
    "resource", RESOURCES, ids=lambda r: f"{r['kind']}/{r['metadata']['name']}"
)
def test_a_resource_fits_its_schema(resource):
    if fields := KUBERAY_FIELDS.get(resource["kind"]):
        assert resource["apiVersion"] == "ray.io/v1"
        assert shape(resource["spec"], fields) == fields
    else:
        assert validate(resource, KUBERNETES, strict=True) == KUBERNETES


@pytest.mark.parametrize("pod", [*RAY_PODS, "submitter"])
def test_a_pod_within_a_ray_resource_fits_its_schema(pod):
    assert validate(as_resource(PODS[pod]), KUBERNETES, strict=True) == KUBERNETES


@pytest.mark.parametrize("mistake", [{"volumeMount": []}, {"env": [{"name": "A", "value": 1}]}])
def test_a_mistake_in_a_pod_is_found(mistake):
    template = copy.deepcopy(PODS["samestep/gpu"])
    container_of(template).update(mistake)
    with pytest.raises(ValidationError):
        validate(as_resource(template), KUBERNETES, strict=True)


@pytest.mark.parametrize("mistake", [{"maxReplica": 8}, {"replicas": "1"}])
def test_a_mistake_in_a_kuberay_field_is_found(mistake):
    cluster = copy.deepcopy(CLUSTERS["samestep"])
    cluster["workerGroupSpecs"][-1].update(mistake)
    assert shape(cluster, CLUSTER_FIELDS) != CLUSTER_FIELDS


@pytest.mark.parametrize("name", CLUSTERS)
def test_a_cluster_needs_a_token_and_has_the_pinned_ray(name):
    cluster = CLUSTERS[name]
    assert cluster["authOptions"] == {"mode": "token"}
    assert f"ray=={cluster['rayVersion']}" in lines_of(ROOT / "infra" / "constraints.txt")


@pytest.mark.parametrize("name", CLUSTERS)
def test_rays_autoscaler_finds_a_head_without_cpus_and_two_groups_to_grow(name):
    resource = {"metadata": {"name": name, "namespace": "ours"}, "spec": CLUSTERS[name]}
    config = autoscaling_config._derive_autoscaling_config_from_ray_cr(copy.deepcopy(resource))
    found = {
        group: (node["resources"]["CPU"], node["resources"].get("GPU", 0), node["max_workers"])
        for group, node in config["available_node_types"].items()
    }
    assert found == {"headgroup": (0, 0, 0), "cpu": (8, 0, 8), "gpu": (6, 1, 8)}
    assert CLUSTERS[name]["enableInTreeAutoscaling"] is True


def test_nothing_is_exposed():
    assert not {resource["kind"] for resource in RESOURCES} & {"Ingress", "Gateway", "HTTPRoute"}
    types = [service["spec"]["type"] for service in of_kind("Service")]
    assert set(types + values_of("serviceType", RESOURCES)) == {"ClusterIP"}
    for key in ("hostPort", "hostNetwork", "nodePort", "externalIPs", "enableIngress", "ipBlock"):
        assert not values_of(key, RESOURCES), key


def test_no_manifest_holds_a_secret():
    assert not of_kind("Secret")
    variables = [variable for listed in values_of("env", RESOURCES) for variable in listed]
    secret = [v for v in variables if re.search("PASSWORD|SECRET|TOKEN|KEY", v["name"])]
    assert secret
    assert all("value" not in v and "secretKeyRef" in v["valueFrom"] for v in secret)
    # In a URI, in a ConfigMap's file, or put on a command line by Kubernetes' $(NAME).
    assert not re.findall(r"://[^/\s]*:[^/\s]*@|password\s*=|\$\(", str(RESOURCES))


def test_the_docs_create_every_secret_that_is_used():
    page = (ROOT / "docs" / "kubernetes.md").read_text("utf-8")
    created = dict(re.findall(r"create secret generic (\S+)(.*?)\n\n", page, re.S))
    assert {used["name"] for used in values_of("secretRef", RESOURCES)} <= set(created)
    for used in values_of("secretKeyRef", RESOURCES):
        assert f"{used['key']}=" in created[used["name"]]
    assert not set(created) & set(CLUSTERS)  # KubeRay would look for the token in that Secret.


@pytest.mark.parametrize("pod", PODS)
def test_no_pod_runs_as_root(pod):
    assert PODS[pod]["spec"]["securityContext"]["runAsNonRoot"] is True
    assert container_of(PODS[pod])["securityContext"]["allowPrivilegeEscalation"] is False


def labels_of(pod):
    added = {"ray.io/node-type": "head" if pod.endswith("/head") else "worker"}  # by KubeRay
    return PODS[pod]["metadata"]["labels"] | (added if pod in RAY_PODS else {})


def selects(selector, labels):
    assert set(selector) <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()


def open_ports(target, namespace, labels):
    """Those on which a pod with these labels reaches `target`, by Kubernetes' rules."""

    def admits(peer):
        space = peer.get(
            "namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": "ours"}}
        )
        in_space = selects(space, {"kubernetes.io/metadata.name": namespace})
        return in_space and selects(peer.get("podSelector", {}), labels)

    policies = [policy["spec"] for policy in of_kind("NetworkPolicy")]
    policies = [p for p in policies if "Ingress" in p["policyTypes"]]
    policies = [p for p in policies if selects(p["podSelector"], labels_of(target))]
    rules = [rule for policy in policies for rule in policy["ingress"]] if policies else [{}]
    rules = [rule for rule in rules if not rule.get("from") or any(map(admits, rule["from"]))]
    if any(not rule.get("ports") for rule in rules):
        return "all"
    return {port["port"] for rule in rules for port in rule["ports"]}


def test_a_pod_takes_traffic_only_from_those_that_need_it():
    operator = {"app.kubernetes.io/name": "kuberay-operator"}
    sources = {pod: ("ours", labels_of(pod)) for pod in PODS}
    sources |= {f"foreign {pod}": ("other", labels_of(pod)) for pod in PODS}
    sources |= {"operator": ("kuberay", operator), "foreign operator": ("other", operator)}
    sources |= {"neighbour": ("ours", {}), "operator's neighbour": ("kuberay", {})}
    found = {
        (source, target): ports
        for source in sources
        for target in PODS.keys() - {"submitter"}  # which listens on no port
        if (ports := open_ports(target, *sources[source]))
    }
    peers = [(a, b) for a in RAY_PODS for b in RAY_PODS if a.split("/")[0] == b.split("/")[0]]
    assert found == dict.fromkeys(peers, "all") | {
        ("operator", "samestep/head"): {8265},
        ("operator", "pretrain/head"): {8265},
        ("submitter", "pretrain/head"): {8265},
        ("samestep/head", "mlflow"): {5000},
        ("pretrain/head", "mlflow"): {5000},
        ("mlflow", "postgres"): {5432},
    }


@pytest.mark.parametrize("pod", RAY_PODS)
def test_shared_memory_holds_the_object_store_and_more(pod):
    container = container_of(PODS[pod])
    (name,) = [m["name"] for m in container["volumeMounts"] if m["mountPath"] == "/dev/shm"]
    (volume,) = [v["emptyDir"] for v in PODS[pod]["spec"]["volumes"] if v["name"] == name]
    memory = gibibytes(container["resources"]["limits"]["memory"])
    assert volume["medium"] == "Memory"
    assert (
        memory * DEFAULT_OBJECT_STORE_MEMORY_PROPORTION + 2
        <= gibibytes(volume["sizeLimit"])
        < memory
    )


def test_the_ray_job_runs_the_job_of_its_config_map(tmp_path):
    *command, path = shlex.split(RAY_JOB["entrypoint"])
    path, head = PurePosixPath(path), PODS["pretrain/head"]
    mounts = container_of(head)["volumeMounts"]
    (name,) = [m["name"] for m in mounts if m["mountPath"] == str(path.parent)]
    (source,) = [v["configMap"]["name"] for v in head["spec"]["volumes"] if v["name"] == name]
    text = find("ConfigMap", source)["data"][path.name]
    assert command == ["samestep", "run"]
    assert parse(text)[0]["output"].startswith("s3://")
    assert load_job(write_lines(tmp_path / path.name, [text])).name == "pretrain"


def test_the_ray_job_is_tried_again_and_has_time_to_stop():
    assert RAY_JOB["backoffLimit"] > 0
    assert parse(RAY_JOB["runtimeEnvYAML"]) == [{"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "600"}}]


def test_an_image_is_built_from_the_code_and_from_nothing_else(tmp_path):
    for folder in ("orchestrator", "pipelines"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("README.md", "pyproject.toml", "infra/constraints.txt"):
        write_lines(tmp_path / name, [])
    needed = {path for path in tmp_path.rglob("*") if path.is_file()}
    private = ["runs/a/job.yaml", "data/a.txt", ".venv/a.py", ".git/config", ".env", "infra/s3.env"]
    for name in (*private, "orchestrator/.env"):
        write_lines(tmp_path / name, [])

    patterns = [line for line in lines_of(ROOT / ".dockerignore") if not line.startswith("#")]
    sent = {tmp_path / name for name in exclude_paths(str(tmp_path), patterns)}
    assert {path for path in sent if path.is_file()} == needed
    copies = [
        line.split() for line in lines_of(ROOT / "infra" / "Dockerfile") if line[:5] == "COPY "
    ]
    copied = [tmp_path / source for words in copies for source in words[1:-1]]
    assert all(source.exists() for source in copied)
    assert all(any(map(path.is_relative_to, copied)) for path in needed)
