# yaml-language-server: $schema=../schemas/job.json
#
# One allocation on every Linux node, also on those that join later.
#
#   drover apply -f manifests/system.yaml --wait
#   drover logs load
apiVersion: drover.dev/v1
kind: Job
metadata:
  name: load
spec:
  type: system
  priority: 80
  preempt: true              # on a full node, work of lower priority makes room
  constraints:
    - {key: drover.dev/os, operator: In, values: [linux]}
  groups:
    - name: main
      update:
        minHealthyTime: 1s
      tasks:
        - name: main
          driver: raw_exec
          config:
            command: sh
            args:
              - -c
              - |
                while true; do
                  echo "$DROVER_NODE: $(cat /proc/loadavg)"
                  sleep 60
                done
          resources: {cpu: 10m, memory: 16Mi}
