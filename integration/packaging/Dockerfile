# The image of the Helm chart, and of config/examples/installer.yaml. `make image` builds it from the tarball.
ARG BASE=busybox:stable
FROM $BASE
ADD berth-*.tar.gz /opt/berth/
COPY install-node.sh run-on-node.sh /opt/berth/
CMD ["sh", "/opt/berth/install-node.sh"]
