variable "image" {}

job "pair" {
  group "pair" {
    update { min_healthy_time = "200ms" }
    network {
      mode = "bridge"
      port "http" { to = 8080 }
    }
    task "behind" {
      driver = "exec"
      lifecycle {
        hook    = "prestart"
        sidecar = true
      }
      config {
        command = "/bin/sh"
        args    = ["-c", "echo from behind > alloc/data/index.html; exec python3 -m http.server 9000 --bind 127.0.0.1 -d alloc/data"]
      }
    }
    task "front" {
      driver = "docker"
      config {
        image = var.image
        init  = true
        ports = ["http"]
        args = ["sh", "-c", <<-EOT
          until wget -q -O /local/index.html http://127.0.0.1:9000; do sleep 0.05; done
          echo $NOMAD_PORT_http $NOMAD_HOST_PORT_http >> /local/index.html
          exec httpd -f -p $NOMAD_PORT_http -h /local
        EOT
        ]
      }
    }
  }
}
