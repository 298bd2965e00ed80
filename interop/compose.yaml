# From nothing to interop-report/index.html:
#   docker compose -f interop/compose.yaml run --rm --build interop
services:
  interop:
    image: warp-interop
    build:
      context: ..
      dockerfile: interop/Dockerfile
      args:
        BASE: ${BASE:-debian:trixie-slim}
    # The harness makes networks of its own inside the container, and needs no other.
    network_mode: none
    cap_add: [SYS_ADMIN, NET_ADMIN]
    devices: ["/dev/net/tun:/dev/net/tun"]
    volumes: ["../interop-report:/srv/interop-report"]
