# Two images, built from the root of the checkout:
#   docker build -f infra/Dockerfile -t samestep:0.1.0 .
#   docker build -f infra/Dockerfile --target mlflow -t samestep-mlflow:0.1.0 .

FROM python:3.11-slim-bookworm AS base
# There is no virtual environment: KubeRay may start Ray in a login shell, which resets PATH.
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
RUN useradd --create-home --uid 1000 --user-group samestep
WORKDIR /home/samestep
COPY infra/constraints.txt /opt/constraints.txt


FROM base AS mlflow
# hadolint ignore=DL3013
RUN pip install --constraint /opt/constraints.txt 'mlflow[auth]' 'psycopg[binary]'
# Kubernetes can only verify runAsNonRoot for a user that is given by number.
USER 1000:1000


FROM base AS samestep
# KubeRay starts Ray with bash, which the base has, and its older releases probe it with wget.
# Triton needs a C compiler when it first runs a kernel.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*
# PyPI's torch brings CUDA and NCCL. It is gigabytes, so it has a layer that outlives code changes.
# hadolint ignore=DL3013
RUN pip install --constraint /opt/constraints.txt torch \
    && python -c "import torch; assert torch.version.cuda, 'this torch has no CUDA'"
COPY README.md pyproject.toml /opt/samestep/
COPY orchestrator /opt/samestep/orchestrator
COPY pipelines /opt/samestep/pipelines
RUN pip install --constraint /opt/constraints.txt /opt/samestep
# Some device plugins, GKE's among them, mount the driver here and do not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000:1000
CMD ["samestep", "--help"]
