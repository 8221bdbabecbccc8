"""What can be known of infra/ without Docker or Kubernetes."""

import copy
import re
import shlex
import shutil
from pathlib import PurePosixPath

import jsonschema
import pytest
from docker.utils.build import exclude_paths
from kubernetes_validate import ValidationError, validate
from ray._private.ray_constants import DEFAULT_OBJECT_STORE_MEMORY_PROPORTION
from ray.autoscaler._private.kuberay import autoscaling_config

from orchestrator.job_file import load_job
from tests.infra.manifests import RESOURCES, container_of, find, kuberay_schema, parse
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
    "mlflow": find("Deployment", "mlflow")["spec"]["template"],
    "postgres": find("StatefulSet", "mlflow-postgres")["spec"]["template"],
}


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
    if resource["apiVersion"] == "ray.io/v1":
        jsonschema.Draft4Validator(kuberay_schema(resource["kind"])).validate(resource)
    else:
        assert validate(resource, KUBERNETES, strict=True) == KUBERNETES


@pytest.mark.parametrize("pod", RAY_PODS)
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
    cluster = copy.deepcopy(find("RayCluster", "samestep"))
    cluster["spec"]["workerGroupSpecs"][-1].update(mistake)
    assert not jsonschema.Draft4Validator(kuberay_schema("RayCluster")).is_valid(cluster)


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
    for expression in selector.get("matchExpressions", []):
        assert expression["operator"] == "In"
        if labels.get(expression["key"]) not in expression["values"]:
            return False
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
    # As KubeRay's Helm chart and its config/manager/manager.yaml label the operator's pod.
    component = {"app.kubernetes.io/component": "kuberay-operator"}
    by_helm = component | {"app.kubernetes.io/name": "kuberay-operator"}
    by_kustomize = component | {"app.kubernetes.io/name": "kuberay"}
    operators = {
        "Helm": ("kuberay", by_helm),
        "kustomize": ("default", by_kustomize),
        "older kustomize": ("ray-system", by_kustomize),
    }
    sources = {pod: ("ours", labels_of(pod)) for pod in PODS}
    sources |= {f"foreign {pod}": ("other", labels_of(pod)) for pod in PODS}
    sources |= operators | {"foreign operator": ("other", by_helm)}
    sources |= {"neighbour": ("ours", {}), "operator's neighbour": ("kuberay", {})}
    found = {
        (source, target): ports
        for source in sources
        for target in PODS
        if (ports := open_ports(target, *sources[source]))
    }
    peers = [(a, b) for a in RAY_PODS for b in RAY_PODS if a.split("/")[0] == b.split("/")[0]]
    assert found == dict.fromkeys(peers, "all") | {
        **{(operator, f"{name}/head"): {8265} for operator in operators for name in CLUSTERS},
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


def test_no_pod_that_follows_the_log_can_end_the_ray_job():
    assert RAY_JOB["submissionMode"] == "HTTPMode"
    assert not {"submitterConfig", "submitterPodTemplate"} & RAY_JOB.keys()


def test_mlflow_s_volume_holds_several_models_of_7b_weights():
    claim = find("PersistentVolumeClaim", "mlflow-artifacts")["spec"]
    assert gibibytes(claim["resources"]["requests"]["storage"]) << 30 > 5 * 7e9 * 4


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
