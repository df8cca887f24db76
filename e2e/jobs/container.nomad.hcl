variable "image" {}

job "site" {
  group "site" {
    update { min_healthy_time = "200ms" }
    network {
      port "http" { to = 80 }
    }
    task "httpd" {
      driver = "docker"
      config {
        image           = var.image
        command         = "httpd"
        args            = ["-f", "-p", "${NOMAD_PORT_http}", "-h", "/www"]
        ports           = ["http"]
        volumes         = ["local/www/:/www:ro", "scratch:/made"]
        hostname        = "site-${NOMAD_ALLOC_INDEX}"
        extra_hosts     = ["array:192.0.2.9"]
        dns_servers     = ["192.0.2.53"]
        group_add       = ["4242"]
        shm_size        = 2097152
        init            = true
        readonly_rootfs = true
        ulimit { nofile = "555" }
        sysctl = { "net.core.somaxconn" = "777" }
      }
      template {
        destination = "local/www/index.html"
        change_mode = "noop"
        data        = <<-EOT
          {{ key "site/motto" }} on {{ env "NOMAD_PORT_http" }} of {{ env "attr.kernel.name" }}
        EOT
      }
      template {
        destination = "secrets/env"
        env         = true
        data        = "KEY={{ with secret \"kv/site\" }}{{ .Data.data.key }}{{ end }}"
      }
      service {
        port = "http"
        check {
          type     = "http"
          method   = "HEAD"
          path     = "/"
          interval = "1s"
          timeout  = "30s"
        }
      }
    }
  }
}
