#!/bin/sh
# The package's postinst. It restarts the metrics server if that runs, and enables nothing.
set -e

if [ "$1" = configure ] && [ -z "${DPKG_ROOT:-}" ] && [ -d /run/systemd/system ]; then
    { systemctl daemon-reload && systemctl try-restart berth-metrics.service; } || true
fi
