# The image of config/examples/installer.yaml. `make image` builds it from the tarball.
ARG BASE=busybox:stable
FROM $BASE
ADD berth-*.tar.gz /opt/berth/
COPY install-node.sh /opt/berth/
CMD ["sh", "/opt/berth/install-node.sh"]
