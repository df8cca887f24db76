# yaml-language-server: $schema=../schemas/job.json
#
# Runs to completion once on every node. `drover restart inventory` runs it everywhere again.
#
#   drover apply -f manifests/sysbatch.yaml --wait
#   drover logs inventory
apiVersion: drover.dev/v1
kind: Job
metadata:
  name: inventory
spec:
  type: sysbatch
  groups:
    - name: main
      parallelism: 10        # nodes at a time
      tasks:
        - name: main
          driver: raw_exec
          config:
            command: sh
            args:
              - -c
              - |
                echo "$DROVER_NODE runs $(uname -sr)"
          resources: {cpu: 10m, memory: 16Mi}
