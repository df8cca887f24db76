"""Answers the checks of services.nomad.hcl. The path says how: /STATUS, or /STATUS/LOCATION."""

import http.server
import os
import time


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        _, word, rest = (self.path + "/" * (self.path.count("/") < 2)).split("/", 2)
        location = rest if "://" in rest else f"/{rest}"
        if word == "loop":
            word, location = "302", "/loop"
        elif word == "hops":
            word, location = (
                ("302", f"/hops/{int(rest) - 1}") if int(rest) else ("200", "/")
            )
        elif word == "method":
            word = "200" if self.command == rest else "405"
        elif word == "header":
            word = "200" if self.headers[rest] == "given" else "403"
        elif word == "slow":
            time.sleep(3600)
        self.send_response(200 if word == "endless" else int(word))
        if location != "/":
            self.send_header("Location", location)
        self.end_headers()
        if word == "endless":
            time.sleep(3600)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


Server(("", int(os.environ["NOMAD_PORT_http"])), Handler).serve_forever()
