# kubectl apply -f configs/cluster/kuberay.yaml        (KubeRay 1.6 or later)
#
# Starts a cluster with CPU and GPU workers, serves a buffer on a GPU and runs the example against
# it. The cluster and the buffer stay up until `kubectl delete rayjob raybuffer`.
# Build the image from the Dockerfile beside this file, and name it below.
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
      rayStartParams: {num-cpus: "0"}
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
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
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
        rayStartParams: {}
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
