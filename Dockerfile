# docs/guide/containers.md says how to build and run this.
FROM debian:bookworm-slim AS base

# The compiler and Python's headers are for pytorch+compile.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

COPY . /tmp/source
RUN python3 -m venv /opt/samegraph \
    && /opt/samegraph/bin/pip install --no-cache-dir "/tmp/source[cluster]" \
    && rm -rf /tmp/source

# Apart from the cache, which must be writable where an image often is not.
ENV SAMEGRAPH_ENVIRONMENTS=/opt/samegraph/environments
ENV PATH=/opt/samegraph/bin:$PATH
WORKDIR /results
ENTRYPOINT ["samegraph"]
CMD ["--help"]


# The frameworks' wheels bring CUDA's libraries, and the host brings the driver.
FROM base AS cuda
ARG BACKENDS=all
ARG CUDA=13
RUN HOME=/tmp/build samegraph install --device cuda --cuda-version "$CUDA" --backends "$BACKENDS" \
    && rm -rf /tmp/build /root/.m2
ENV NVIDIA_VISIBLE_DEVICES=all
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility


FROM base AS cpu
ARG BACKENDS=all
RUN HOME=/tmp/build samegraph install --device cpu --backends "$BACKENDS" \
    && rm -rf /tmp/build /root/.m2
