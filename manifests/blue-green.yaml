# yaml-language-server: $schema=../schemas/job.json
#
# A service whose new version runs in full beside the old one, which then stops all at once.
#
#   drover apply -f manifests/blue-green.yaml --wait
#   sed 's/VERSION: 1.0/VERSION: 1.10/' manifests/blue-green.yaml | drover apply -f - --wait
apiVersion: drover.dev/v1
kind: Job
metadata:
  name: blue-green
spec:
  groups:
    - name: app
      count: 2
      ports:
        - name: http
      services:
        - name: blue-green
          port: http
          checks:
            - {type: http, path: /, interval: 2s}
      update:
        canary: 2            # as many as count
        autoPromote: true    # without it, the switch waits for drover rollout promote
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
