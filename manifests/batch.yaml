# yaml-language-server: $schema=../schemas/job.json
#
# A batch job of four slots. Each runs to completion once, and applying this file again runs nothing.
#
#   drover apply -f manifests/batch.yaml --wait
#   drover logs sums
apiVersion: drover.dev/v1
kind: Job
metadata:
  name: sums
spec:
  type: batch
  groups:
    - name: shard
      count: 4
      tasks:
        - name: add
          driver: raw_exec
          config:
            command: sh
            args:
              - -c
              - |
                first=$((DROVER_ALLOC_INDEX * SIZE + 1))
                last=$((first + SIZE - 1))
                echo "the sum of $first to $last is $(((first + last) * SIZE / 2))"
          env:
            SIZE: 1000
          resources: {cpu: 100m, memory: 16Mi}
