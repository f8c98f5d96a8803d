#!/usr/bin/env bash
# Builds the installer's image from the tarball that dist.sh wrote last.
#
# usage: image.sh DIST-DIR DOCKER-BUILD-OPTION...
set -euo pipefail

here=$(dirname "$0")
context=$(mktemp -d)
trap 'rm -rf "$context"' EXIT
cp "$here"/{Dockerfile,install-node.sh,run-on-node.sh} "$1/$(grep -o 'berth-.*tar.gz' "$1/SHA256SUMS")" "$context"
docker build "${@:2}" "$context"
