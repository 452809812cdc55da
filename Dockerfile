# The layout is the one that OpenSandbox's control plane expects: see docs/deployment.md.

# Debian, with cargo on PATH.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm
# Any image with sh, cp, chmod and ln. Its tools are what sessions get when the image runs by itself.
ARG RUNTIME_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY scripts/install-tools.sh scripts/
RUN scripts/install-tools.sh dist
COPY . .
RUN scripts/dist/build.sh /dist
# OpenSandbox's server warns that isolation and hardening are unavailable unless these two exist. Nothing runs them.
RUN mkdir /libexec && cd /libexec && \
    printf '#!/bin/sh\necho "$0 is a placeholder: execd does this work itself" >&2\nexit 1\n' >opensandbox-launcher && \
    chmod 755 opensandbox-launcher && cp opensandbox-launcher opensandbox-session-gate

FROM ${RUNTIME_IMAGE}
COPY --from=build /dist/execd/execd /dist/execd/deploy/bootstrap.sh /
COPY --from=build /dist/execd/execctl /dist/execd/bwrap /usr/local/bin/
COPY --from=build /libexec /usr/local/libexec/
COPY --from=build /dist/execd/LICENSE /dist/execd/licenses /usr/share/licenses/execd/
RUN ln -s execd /execd-ebpf && ln -s /execd /usr/local/bin/execd
ENV EXECD_HOST=0.0.0.0
WORKDIR /
EXPOSE 44772
ENTRYPOINT ["./execd"]
