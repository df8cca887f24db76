variable "folder" {}

job "guest" {
  update { min_healthy_time = "200ms" }
  dynamic "group" {
    for_each = { gentle = true, abrupt = false }
    labels   = [group.key]
    content {
      network {
        port "ssh" {}
      }
      task "machine" {
        driver       = "qemu"
        kill_timeout = "60s"
        config {
          image_path        = "local/guest.img"
          graceful_shutdown = group.value
          port_map { ssh = 22 }
        }
        artifact { source = "file://${var.folder}/guest.img" }
        resources { memory = 64 }
      }
    }
  }
}
