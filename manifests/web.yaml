# yaml-language-server: $schema=../schemas/job.json
#
# A service of two groups. Each allocation gets a free port, and serves a folder on it.
#
#   drover apply -f manifests/web.yaml --wait
#   drover get allocs          # shows the ports
apiVersion: drover.dev/v1
kind: Job
metadata:
  name: web
spec:
  groups:
    - name: frontend
      count: 2
      ports:
        - name: http
      update:
        minHealthyTime: 2s
      tasks:
        # Runs to its end before the main task starts, and shares a folder with it.
        - name: render
          lifecycle: {hook: prestart}
          driver: raw_exec
          config:
            command: sh
            args: [-c, 'echo "Hello from $DROVER_ALLOC" > "$DROVER_ALLOC_DIR/index.html"']
          resources: {cpu: 10m, memory: 16Mi}
        - name: server
          driver: raw_exec
          config:
            command: python3
            args: [-u, -m, http.server, "${DROVER_PORT_http}", --bind, 127.0.0.1, --directory, "${DROVER_ALLOC_DIR}"]
          resources: {cpu: 100m, memory: 64Mi}

    - name: files
      ports:
        - name: http
      update:
        minHealthyTime: 2s
      tasks:
        - name: server
          driver: raw_exec
          config:
            command: python3
            args: [-u, -m, http.server, "${DROVER_PORT_http}", --bind, 127.0.0.1, --directory, "${DROVER_TASK_DIR}"]
          resources: {cpu: 100m, memory: 64Mi}
