apiVersion: v1
kind: Pod
metadata:
  name: db
  annotations:
    berth.cores/db: "1"
spec:
  runtimeClassName: berth
  containers:
    - name: db
      image: busybox
      command: [sh, -c, 'echo "on CPU $BERTH_CPUS"; exec sleep 86400']
      resources:
        # A container can reserve no more than it requests.
        requests: {cpu: "1"}
