# yaml-language-server: $schema=../schemas/job.json
#
# Two jobs, of which the second starts once the first is complete.
#
#   drover apply -f manifests/pipeline.yaml --wait
apiVersion: drover.dev/v1
kind: Job
metadata:
  name: extract
spec:
  type: batch
  groups:
    - name: main
      count: 4
      parallelism: 2
      tasks:
        - name: main
          driver: raw_exec
          config:
            command: sh
            args:
              - -c
              - |
                echo "extracting part $DROVER_ALLOC_INDEX"
          resources: {cpu: 10m, memory: 16Mi}
---
apiVersion: drover.dev/v1
kind: Job
metadata:
  name: report
spec:
  type: batch
  after: [extract]
  groups:
    - name: main
      tasks:
        - name: main
          driver: raw_exec
          config:
            command: sh
            args:
              - -c
              - |
                echo "all parts are extracted"
          resources: {cpu: 10m, memory: 16Mi}
