# One conversion on Kubernetes, with KubeRay 1.6 or newer:  kubectl apply -f deploy/rayjob.yaml
# Build the two images from deploy/Dockerfile, and give the service account `reshard` access to the buckets.
apiVersion: v1
kind: ServiceAccount # KubeRay gives it the autoscaler's role, but does not create an account that a pod names
metadata:
  name: reshard
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: reshard
spec:
  entrypoint: >-
    reshard convert s3://my-models/qwen3-235b s3://my-checkpoints/qwen3-235b
    --to megatron --pp 2 --ep 8 --workers 120 --verify forward --report s3://my-checkpoints/reports/qwen3-235b.html
  runtimeEnvYAML: | # the worker groups below, which Ray does not tell a job about before their nodes exist
    env_vars:
      RESHARD_NODE_TYPES: |
        movers: {max_workers: 16, resources: {CPU: 30, memory: 51539607552}}
        verifiers:
          max_workers: 2
          resources: {CPU: 96, GPU: 8, memory: 1099511627776}
          labels: {reshard/role: verifier}
  backoffLimit: 2 # a new attempt continues from the journal
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions: { version: v2 } # v1 ignores labels
    authOptions: { mode: token }
    headGroupSpec:
      rayStartParams: { num-cpus: "0", disable-usage-stats: "true" }
      template:
        spec:
          serviceAccountName: reshard
          containers:
            - name: ray
              image: example.com/reshard:cpu
              resources:
                limits: { cpu: "4", memory: 16Gi }
    workerGroupSpecs:
      - groupName: movers
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: reshard
            containers:
              - name: ray
                image: example.com/reshard:cpu
                resources:
                  limits: { cpu: "30", memory: 48Gi }
      - groupName: verifiers
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        labels: { reshard/role: verifier } # so that the autoscaler never adds one for a mover
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: reshard
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray
                image: example.com/reshard:gpu
                resources:
                  limits: { cpu: "96", memory: 1024Gi, nvidia.com/gpu: "8" }
