# kubectl apply -f configs/cluster/kuberay.yaml        (KubeRay 1.6 or later)
#
# Starts a cluster with CPU and GPU workers, serves a buffer on a GPU and runs the example against
# it. The cluster and the buffer stay up until `kubectl delete rayjob raybuffer`.
# Build the image from the Dockerfile beside this file, and name it below.
#
# Only a process in a shard's own container can read its memory: a sidecar or another pod cannot.
# So the example's learner is a Ray task on the GPU worker, not the job's driver on the head.
#
# For rows that outlive a worker's pod, set RAYBUFFER_CONFIG below to
# /home/ray/raybuffer/configs/cluster/replay_replicated.yaml instead. Pods may share a Kubernetes
# node: to outlive that too, give the workers a podAntiAffinity on kubernetes.io/hostname.
#
# KubeRay would offer a container's whole limit as `memory`, and Ray would take 30% more for its
# object store. So each group states both, leaving room for the processes themselves.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raybuffer
spec:
  entrypoint: bash /home/ray/raybuffer/scripts/cluster/serve.sh
  shutdownAfterJobFinishes: false
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token # the operator makes the token, and keeps it in a Secret
    headGroupSpec:
      # Without `memory`, no shard lands here.
      rayStartParams: {num-cpus: "0", memory: "0", object-store-memory: "1073741824"} # 1Gi
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/raybuffer:0.1.0
              env:
                - {name: RAYBUFFER_CONFIG, value: /home/ray/raybuffer/configs/cluster/replay_gpu.yaml}
                - {name: RAYBUFFER_RUN, value: python /home/ray/raybuffer/scripts/examples/named_buffer.py replay}
                - {name: RAYBUFFER_NODES, value: "4"} # the head and every replica below
                - {name: RAYBUFFER_TIMEOUT, value: "900"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: "disabled://none"} # or it posts one report
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {memory: "4294967296", object-store-memory: "1073741824"} # 4Gi, 1Gi
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {memory: "8589934592", object-store-memory: "2147483648"} # 8Gi, 2Gi
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
