apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: berth
handler: berth
scheduling:
  nodeSelector:
    berth.local/ready: "true"
