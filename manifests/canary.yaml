# yaml-language-server: $schema=../schemas/job.json
#
# A service whose new version first runs as one extra allocation, until you promote it.
#
#   drover apply -f manifests/canary.yaml --wait
#   sed 's/VERSION: 1.0/VERSION: 1.10/' manifests/canary.yaml | drover apply -f -
#   drover rollout status canary     # returns when the canary is healthy
#   drover rollout promote canary --wait
apiVersion: drover.dev/v1
kind: Job
metadata:
  name: canary
spec:
  groups:
    - name: app
      count: 2
      ports:
        - name: http
      services:
        - name: canary
          port: http
          checks:
            - {type: http, path: /, interval: 2s}
      update:
        canary: 1
        autoRevert: true     # a canary that fails is taken back without your help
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
