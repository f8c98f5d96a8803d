#!/bin/sh
# The package's prerm. It warns of each container manager whose configuration still names berth,
# since that manager could no longer start those containers. It also stops the metrics server.
set -e

if [ "$1" = remove ] && [ -z "${DPKG_ROOT:-}" ]; then
    /usr/bin/berth before-removal || true
    if [ -d /run/systemd/system ]; then
        systemctl --quiet disable --now berth-metrics.service || true
    fi
fi
