# A sweep on Kubernetes, with the KubeRay operator: kubectl apply -f cluster/rayjob.yaml
# Fill in the lines marked EDIT. The image is rayproject/ray:2.61.0-py311-cu130 with vistaray
# installed in it, and the service account may read and write the bucket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: vistaray
spec:
  # KubeRay does not tell a job what its autoscaler can start. The last two options do: they are
  # the totals of the worker groups below, each at its maxReplicas.
  entrypoint: >-
    python -m vistaray tune dman s3://my-vistaray-bucket/data/photos.jsonl
    --storage s3://my-vistaray-bucket/store --cluster-cpus 80 --cluster-gpus 2
  # EDIT: the bucket, twice above
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # drivers only, so that work always goes to workers
      template:
        spec:
          serviceAccountName: &account vistaray  # EDIT
          containers:
            - name: ray
              image: &image my-vistaray-image  # EDIT
              env: &env
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: disabled}
              resources:
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: *account
            containers:
              - name: ray
                image: *image
                env: *env
                resources:
                  limits: {cpu: 8, memory: 28Gi, nvidia.com/gpu: 1}
      - groupName: decode
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: *account
            containers:
              - name: ray
                image: *image
                env: *env
                resources:
                  limits: {cpu: 16, memory: 28Gi}
