# One conversion on Kubernetes, with KubeRay 1.6 or newer:  kubectl apply -f deploy/rayjob.yaml
# Build the two images from deploy/Dockerfile, and give the service account `reshard` access to the buckets.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: reshard
spec:
  entrypoint: >-
    reshard convert s3://my-models/qwen3-235b s3://my-checkpoints/qwen3-235b
    --to megatron --pp 2 --ep 8 --workers 120
  runtimeEnvYAML: | # a forward check plans for GPU nodes before they exist
    env_vars:
      RESHARD_NODE_TYPES: "{verifiers: {max_workers: 2, resources: {CPU: 96, GPU: 8}}}"
  backoffLimit: 2 # a new attempt continues from the journal
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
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
