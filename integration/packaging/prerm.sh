#!/bin/sh
# The package's prerm. An engine whose file still names berth cannot start those containers.
set -e

if [ "$1" = remove ] && [ -z "${DPKG_ROOT:-}" ]; then
    /usr/bin/berth before-removal || true
fi
