# yaml-language-server: $schema=../../schemas/job.json
#
# Three web instances that count visits in Redis, behind Traefik. It needs redis-server, traefik and python3 in PATH.
#
#   drover cluster up --agents 3
#   drover apply -f manifests/stack --wait
#   curl http://127.0.0.1:8080/
#
# No request fails while you change VERSION and apply again, or run `drover node drain node-2`.
apiVersion: drover.dev/v1
kind: Job
metadata:
  name: visits
spec:
  affinities:
    - {key: drover.dev/name, operator: NotIn, values: [node-1]}
  groups:
    - name: web
      count: 3
      ports:
        - name: http
      services:
        - name: visits
          port: http
          tags:
            - traefik.http.routers.visits.rule=PathPrefix(`/`)
          checks:
            - {type: http, path: /health, interval: 1s}
      update:
        minHealthyTime: 1s
      tasks:
        - name: web
          driver: raw_exec
          config:
            command: python3
            args: [-u, local/app.py]
          env:
            VERSION: "1"
            # When it changes, the instances restart one at a time.
            REDIS_PASSWORD:
              secretKeyRef: {name: redis, key: password}
          # It serves on for this long after it has left its Service, until Traefik has heard of that.
          shutdownDelay: 3s
          templates:
            # The program reads this at each request, so it needs no restart.
            - destination: local/redis
              changeMode: noop
              data: '{{ range service "redis" }}{{ .Address }} {{ .Port }}{{ end }}'
            - destination: local/app.py
              data: |
                import socket
                from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
                from os import environ

                def count():
                    address, port = open("local/redis").read().split()
                    with socket.create_connection((address, port), 2) as redis:
                        password = environ["REDIS_PASSWORD"].encode()
                        redis.sendall(b"*2\r\n$4\r\nAUTH\r\n$%d\r\n%b\r\nINCR visits\r\n" % (len(password), password))
                        answers = redis.makefile()
                        answers.readline()
                        return int(answers.readline()[1:])

                class Page(BaseHTTPRequestHandler):
                    def do_GET(self):
                        try:
                            visit = 0 if self.path == "/health" else count()
                        except (OSError, ValueError):
                            return self.send_error(503, "Redis does not answer")
                        self.send_response(200)
                        self.end_headers()
                        self.wfile.write(f"visit {visit} to version {environ['VERSION']}\n".encode())

                ThreadingHTTPServer((environ["DROVER_IP_http"], int(environ["DROVER_PORT_http"])), Page).serve_forever()
          resources: {cpu: 100m, memory: 64Mi}
