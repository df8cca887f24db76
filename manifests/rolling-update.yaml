# yaml-language-server: $schema=../schemas/job.json
#
# A service that is updated one allocation at a time. Apply it, change VERSION, and apply it again:
#
#   drover apply -f manifests/rolling-update.yaml --wait
#   sed 's/VERSION: 1.0/VERSION: 1.10/' manifests/rolling-update.yaml | drover apply -f - --wait
#   drover rollout history rolling
apiVersion: drover.dev/v1
kind: Job
metadata:
  name: rolling
spec:
  groups:
    - name: app
      count: 3
      ports:
        - name: http
      services:
        - name: rolling
          port: http
          checks:
            - {type: http, path: /, interval: 2s}
      update:
        maxParallel: 1       # the next one goes only when this one's successor is healthy
        minHealthyTime: 2s   # which it is once its check has passed for this long
        autoRevert: true     # a version that fails is taken back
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
