variable "image" { type = string }

job "numbered" {
  group "web" {
    update { min_healthy_time = "0s" }
    volume "pages" {
      type   = "host"
      source = "root_mirror"
    }
    task "web" {
      driver      = "docker"
      kill_signal = "SIGKILL"
      config {
        image   = var.image
        command = "httpd"
        args    = ["-f", "-p", "8080", "-h", "/pages"]
      }
      volume_mount {
        volume      = "pages"
        destination = "/pages"
      }
      service {
        name         = "numbered"
        port         = 8080
        address_mode = "driver"
        check {
          type         = "http"
          address_mode = "driver"
          path         = "/folder"
          interval     = "1s"
          timeout      = "30s"
        }
      }
    }
  }
}
