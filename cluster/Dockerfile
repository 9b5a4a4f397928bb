# From the project's root: docker build -f cluster/Dockerfile -t sordino:0.2.0 .
FROM python:3.11-slim-bookworm

# Triton compiles a launcher with gcc. Ray's launcher needs ssh, rsync and boto3 on its head.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client rsync \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY app /src/app
COPY metering /src/metering
COPY protos /src/protos
COPY replicas /src/replicas
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src boto3

RUN useradd --create-home --uid 1000 sordino
USER 1000
WORKDIR /home/sordino
# Without this file, Ray asks three cloud metadata services which cloud it is on.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0 NUMBA_CACHE_DIR=/home/sordino/.cache/numba
