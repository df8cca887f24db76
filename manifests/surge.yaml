# yaml-language-server: $schema=../schemas/job.json
#
# A service that never runs short: each new allocation is healthy before the old one stops.
#
#   drover apply -f manifests/surge.yaml --wait
#   sed 's/VERSION: 1.0/VERSION: 1.10/' manifests/surge.yaml | drover apply -f - --wait
apiVersion: drover.dev/v1
kind: Job
metadata:
  name: surge
spec:
  groups:
    - name: app
      count: 2
      ports:
        - name: http
      services:
        - name: surge
          port: http
          checks:
            - {type: http, path: /, interval: 2s}
      update:
        maxSurge: 1          # one slot at a time runs both versions
        maxParallel: 0       # and where there is no room for that, the rollout waits
        minHealthyTime: 1s
      tasks:
        - name: server
          driver: raw_exec
          config:
            command: sh
            args:
              - -c
              - |
                cd local
                echo "version $VERSION" > index.html
                exec python3 -u -m http.server "$DROVER_PORT_http" --bind 127.0.0.1
          env:
            VERSION: 1.0
          resources: {cpu: 50m, memory: 64Mi}
