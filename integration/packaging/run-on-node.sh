#!/bin/sh
# Runs this image's berth tool in the node's mount namespace, from a privileged container in the
# node's PID namespace. The shell stays, since the program is found through its root directory.
#
# usage: run-on-node.sh ARGUMENT...
nsenter -t 1 -m -- "/proc/$$/root/opt/berth/bin/berth" "$@" &
wait $!
