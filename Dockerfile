# The agent's image, for amd64 and arm64.
#   docker build .                   with Mountpoint for Amazon S3 (mount-s3)
#   docker build --target rclone .   with rclone in its place
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
ARG RCLONE_IMAGE=docker.io/rclone/rclone:1.73.3

FROM ${BASE_IMAGE} AS python
# mount-s3 is linked against libfuse2.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libfuse2 python3 \
    && rm -rf /var/lib/apt/lists/*

FROM python AS builder
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl gcc gpg libc6-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY hack/locks/build.txt hack/locks/runtime.txt /locks/
ARG PIP_CERT
ARG PIP_INDEX_URL
# pip byte-compiles what it installs, which matters on a read-only root file system.
RUN python3 -m venv /opt/build \
    && python3 -m venv --without-pip /opt/agent \
    && install="install --no-cache-dir --no-deps --only-binary :all: --require-hashes" \
    && /opt/build/bin/pip $install -r /locks/build.txt \
    && /opt/build/bin/pip --python /opt/agent/bin/python $install -r /locks/runtime.txt
# Every new node waits for this image, so it leaves out 130 MB that the agent never loads: the
# Kubernetes client's asyncio twin with its HTTP library, its typed API classes, and botocore's
# models of all services but S3 and those that give credentials. tests/cluster/test_image.py checks.
RUN /opt/build/bin/pip --python /opt/agent/bin/python uninstall --yes \
        aiohappyeyeballs aiohttp aiohttp-retry aiosignal attrs frozenlist multidict propcache yarl \
    && cd /opt/agent/lib/python3*/site-packages \
    && rm -r kubernetes/aio kubernetes/client/api kubernetes/client/apis \
    && find botocore/data -mindepth 1 -maxdepth 1 -type d \
        ! -name s3 ! -name sts ! -name 'sso*' ! -name signin -exec rm -r {} +

FROM builder AS mountpoint-release
ARG MOUNTPOINT_VERSION=1.25.0
ARG MOUNTPOINT_URL=https://s3.amazonaws.com/mountpoint-s3-release
# The fingerprints of Mountpoint's current and previous release keys. No other key is trusted.
ARG MOUNTPOINT_KEYS="8AEFE705EBE329C0948C75A66F1C3B3AEF4B030B 673FE4061506BB469A0EF857BE397A52B086DA5A"
WORKDIR /release
RUN set -eu; \
    case "$(dpkg --print-architecture)" in \
        amd64) arch=x86_64 ;; \
        arm64) arch=arm64 ;; \
        *) echo "mount-s3 is released for amd64 and arm64 only" >&2; exit 1 ;; \
    esac; \
    archive="${MOUNTPOINT_URL}/${MOUNTPOINT_VERSION}/${arch}/mount-s3-${MOUNTPOINT_VERSION}-${arch}.tar.gz"; \
    curl -fsSL --retry 3 -o KEYS "${MOUNTPOINT_URL}/public_keys/KEYS" \
        -o archive "${archive}" -o archive.asc "${archive}.asc"; \
    gpg --batch --no-autostart --quiet --import KEYS; \
    gpg --batch --no-autostart --export ${MOUNTPOINT_KEYS} >trusted.gpg; \
    gpgv --keyring ./trusted.gpg archive.asc archive; \
    tar -xzf archive --no-same-owner; \
    test -x bin/mount-s3

FROM ${RCLONE_IMAGE} AS rclone-release

FROM python AS runtime
COPY --from=builder /opt/agent /opt/agent
ENV PATH=/opt/agent/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
LABEL org.opencontainers.image.title=csi-node-agent org.opencontainers.image.licenses=Apache-2.0
ENTRYPOINT ["csi-node-agent"]
CMD ["run"]

FROM runtime AS runtime-rclone
COPY --from=rclone-release /usr/local/bin/rclone /usr/local/bin/

FROM runtime AS runtime-mountpoint
COPY --from=mountpoint-release /release/bin/mount-s3 /usr/local/bin/

# The agent's own code is the last layer, so a new release is a small download.
FROM builder AS agent
COPY . /source
RUN /opt/build/bin/python -m pip wheel --no-cache-dir --no-deps --no-build-isolation -w /wheel /source \
    && /opt/build/bin/pip --python /opt/agent/bin/python install --no-cache-dir --no-deps --no-index \
        --root /installed /wheel/*.whl \
    && test -f /installed/opt/agent/lib/python3*/site-packages/agent/s3/backends/rename_guard.so

FROM runtime-rclone AS rclone
COPY --from=agent /installed /

FROM runtime-mountpoint AS mountpoint
COPY --from=agent /installed /
