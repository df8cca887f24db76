# yaml-language-server: $schema=../schemas/job.json
#
# Launches a batch job every minute.
#
#   drover apply -f manifests/periodic.yaml
#   drover describe job clock     # the next run, and those that it has launched
apiVersion: drover.dev/v1
kind: Job
metadata:
  name: clock
spec:
  type: batch
  periodic:
    cron: "* * * * *"
    timeZone: Europe/Berlin
    prohibitOverlap: true
    historyLimit: 3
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
                echo "$DROVER_JOB runs at $(date)"
          resources: {cpu: 10m, memory: 16Mi}
