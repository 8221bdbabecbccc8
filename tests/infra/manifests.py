"""Reading the manifests in infra/."""

from ruamel.yaml import YAML

from tests.support import ROOT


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


def container_of(template):
    (container,) = template["spec"]["containers"]
    return container


def environment(container, secret):
    """`secret` gives the value for a Secret's key."""
    return {
        v["name"]: v["value"] if "value" in v else secret(v["valueFrom"]["secretKeyRef"]["key"])
        for v in container.get("env", [])
    }
