# Build it with `make image IMAGE=NAME`, and push it.
image: berth-installer:latest
# It labels the nodes that are ready, and takes berth off them again.
kubectlImage: registry.k8s.io/kubectl:v1.34.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The nodes to install on.
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
# How many nodes are upgraded at a time.
maxUnavailable: 10%

# berth's settings, as TOML. They become /etc/berth/config.d/50-chart.toml on each node.
settings: ""

binDir: /usr/local/bin
kubeletDir: /var/lib/kubelet
containerd:
  # Where the main file is generated, name a drop-in.
  config: /etc/containerd/config.toml
  restart: systemctl restart containerd

metrics:
  enabled: true
  port: 9750
