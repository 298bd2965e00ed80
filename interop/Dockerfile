# The interop matrix with every peer. Build it from the top of the checkout; see docs/interop.md.
# BASE is any image whose apt has Python 3.11, Go 1.24, Chromium and Firefox ESR, or later ones.
ARG BASE=debian:trixie-slim

FROM ${BASE} AS python
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates python3-venv
ENV XDG_CACHE_HOME=/opt/cache PIP_NO_CACHE_DIR=1 PATH=/opt/venv/bin:$PATH

FROM python AS build
RUN apt-get install --yes --no-install-recommends golang-go
COPY pyproject.toml README.md LICENSE /src/
COPY warp /src/warp
COPY instant_connect /src/instant_connect
COPY interop /src/interop
RUN python3 -m venv /opt/venv && pip install '/src[interop]'
RUN GOCACHE=/tmp/go python -c "from interop.peers.pion_build import build; build('v4'); build('v5')"

FROM python
RUN apt-get install --yes --no-install-recommends chromium firefox-esr iproute2 tini \
 && apt-get clean
COPY --from=build /opt /opt
WORKDIR /srv
# tini reaps the browsers' orphans.
ENTRYPOINT ["tini", "--", "warp", "interop"]
