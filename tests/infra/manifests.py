"""Reading the manifests in infra/."""

from functools import cache

import yaml
from ruamel.yaml import YAML

from tests.support import ROOT, missing


def parse(text):
    """Kubernetes reads YAML 1.1, in which `on` and `no` are not text."""
    reader = YAML(typ="safe", pure=True)
    reader.version = (1, 1)
    return list(reader.load_all(text))


RESOURCES = [
    resource
    for path in sorted(ROOT.glob("infra/*.yaml"))
    for resource in parse(path.read_text("utf-8"))
]


def find(kind, name):
    (found,) = [r for r in RESOURCES if (r["kind"], r["metadata"]["name"]) == (kind, name)]
    return found


@cache
def kuberay_schema(kind):
    """From KubeRay's own CRD. It refuses the unknown fields that Kubernetes would drop."""
    path = ROOT.parent / "shared" / "kuberay" / f"{kind.lower()}s.yaml"
    if not path.exists():
        missing(f"needs ../shared/kuberay/{path.name}")
    definition = yaml.load(path.read_text("utf-8"), yaml.CSafeLoader)  # for its speed
    (version,) = [one for one in definition["spec"]["versions"] if one["name"] == "v1"]
    return strict(version["schema"]["openAPIV3Schema"])


def strict(schema):
    for inner in (schema.get("items"), *schema.get("properties", {}).values()):
        if inner:
            strict(inner)
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    return schema


def container_of(template):
    (container,) = template["spec"]["containers"]
    return container


def environment(container, secret):
    """`secret` gives the value for a Secret's key."""
    return {
        v["name"]: v["value"] if "value" in v else secret(v["valueFrom"]["secretKeyRef"]["key"])
        for v in container.get("env", [])
    }
