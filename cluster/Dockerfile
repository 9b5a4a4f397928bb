# From the project's root: docker build -f cluster/Dockerfile -t sordino:0.2.0 .
# For pools that run vLLM, add: --build-arg VLLM_VERSION=0.32.0
FROM python:3.11-slim-bookworm

# At run time Triton compiles C, and vLLM's torch.compile may compile C++.
# Ray's launcher needs ssh, rsync and boto3 on its head.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc g++ libc6-dev openssh-client rsync \
    && rm -rf /var/lib/apt/lists/*

# Its pins clash with Sordino's, so it gets an environment of its own. There is no nvcc here,
# so it does without the kernels that FlashInfer would compile at run time.
ARG VLLM_VERSION=
RUN if [ -n "$VLLM_VERSION" ]; then \
        python -m venv /opt/vllm && /opt/vllm/bin/pip install --no-cache-dir "vllm==$VLLM_VERSION"; \
    fi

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
ENV RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1
# vLLM would use these without looking for nvcc, which compiles their kernels at run time.
ENV VLLM_USE_FLASHINFER_SAMPLER=0 VLLM_ALLREDUCE_USE_FLASHINFER=0 VLLM_USE_DEEP_GEMM=0
# Sordino refuses a cluster that asks for no token.
ENV RAY_AUTH_MODE=token
ENV RAY_worker_niceness=0 NUMBA_CACHE_DIR=/home/sordino/.cache/numba
# GKE mounts the driver here, and does not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
